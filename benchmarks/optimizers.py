"""AdamW beside Optax's and torch's fused one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optax
import torch

import accumax
from benchmarks.harness import Contender, Jitted, Table, optimizer, race, random_arrays
from benchmarks.workloads import per_tensor_settings, small_shapes


def torch_adamw(params: Sequence[np.ndarray], grads: Sequence[np.ndarray], groups: Sequence[Any] = ()) -> Contender:
    tensors = [torch.tensor(x, requires_grad=True) for x in params]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = torch.tensor(grad)
    listed = [{"params": tensors[rows], "lr": rate, "weight_decay": decay} for rows, rate, decay in groups]
    fused = torch.optim.AdamW(listed or tensors, lr=1e-3, weight_decay=1e-4, fused=True)
    return Contender(fused.step, lambda: [x.detach().numpy() for x in tensors])


def packed(tx: Any, params: Any, grads: Any) -> Jitted:
    return optimizer(tx, accumax.pack(params), accumax.pack(grads), result=lambda carry: carry[0].unpack())


def run() -> Iterator[Table]:
    params, grads = (random_arrays(small_shapes(500), seed) for seed in (0, 1))
    contenders = {
        "accumax.adamw, packed": packed(accumax.adamw(1e-3), params, grads),
        "accumax.adamw": optimizer(accumax.adamw(1e-3), params, grads),
        "optax.adamw": optimizer(optax.adamw(1e-3), params, grads),
        "torch fused AdamW": torch_adamw(params, grads),
    }
    yield race("AdamW on 500 small tensors, 0.58M parameters", contenders, calls=10)

    settings = per_tensor_settings(500)
    groups = [(slice(i, i + 1), *pair) for i, pair in enumerate(zip(*settings.values(), strict=True))]
    each = {i: optax.adamw(rate, weight_decay=decay) for i, (_, rate, decay) in enumerate(groups)}
    contenders = {
        "accumax.adamw, packed": packed(accumax.adamw(**settings), params, grads),
        "optax.adamw, one a tensor": optimizer(optax.partition(each, list(each)), params, grads),
        "torch fused AdamW, a group a tensor": torch_adamw(params, grads, groups),
        # These two do less, and so give other numbers.
        "optax.adamw, one setting for all": optimizer(optax.adamw(1e-3), params, grads, result=None),
        "torch fused AdamW, one setting for all": Contender(torch_adamw(params, grads).call),
    }
    yield race("The same, with a learning rate and a decay for each tensor", contenders, calls=10)

    params, grads = (random_arrays([(2048, 2048)] * 6, seed) for seed in (0, 1))
    source, target = torch.ones(6 * 2048 * 2048), torch.zeros(6 * 2048 * 2048)
    contenders = {
        "accumax.adamw": optimizer(accumax.adamw(1e-3), params, grads),
        "optax.adamw": optimizer(optax.adamw(1e-3), params, grads),
        "torch fused AdamW": torch_adamw(params, grads),
        "a copy of the parameters": Contender(lambda: target.copy_(source)),
    }
    yield race("AdamW on 6 large tensors, 25M parameters", contenders, calls=4)
