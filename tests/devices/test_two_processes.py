import contextlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from tests.devices import layouts, worker
from tests.helpers import SCRIPT_ENVIRONMENT


def test_two_processes_give_the_parameters_of_one():
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        by_hand, fitted = worker.train_by_hand(), worker.fitted_gradient()
    language_model = np.concatenate([np.ravel(x) for x in jax.tree.leaves(layouts.on_one_device()[0])])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in "01":
            command, env = (
                [sys.executable, "-m", worker.__name__, port, rank],
                SCRIPT_ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2"},
            )
            workers.append(stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)))
            stack.callback(workers[-1].kill)
        with ThreadPoolExecutor() as readers:  # A worker whose pipe is full would keep the other waiting.
            outputs = list(readers.map(lambda process: process.communicate(timeout=300)[0], workers))
    assert np.abs(by_hand).min() > 0.01
    assert any(fitted[:2])
    for text in outputs:
        result = json.loads(next(line for line in text.splitlines() if line.startswith("{")))
        assert result["processes"] == 2
        np.testing.assert_allclose(result["jit"], fitted, rtol=1e-4, atol=1e-8)
        np.testing.assert_allclose(result["by hand"], by_hand, rtol=1e-5)
        np.testing.assert_allclose(result["language model"], language_model, rtol=1e-3, atol=2e-5)
        np.testing.assert_allclose(result["parts"], 1 - jax.grad(worker.masked_loss)(1.0, worker.RAGGED), rtol=1e-5)
