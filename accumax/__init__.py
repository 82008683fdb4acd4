"""Optax transformations for batches, example pools and embedding tables that do not fit on the accelerator."""

from accumax import _moved as _moved
from accumax._fit.jit import jit
from accumax._fit.report import Fit
from accumax._grad.batch_grad import batch_grad
from accumax._grad.call import GradInfo
from accumax._grad.chunked import chunked
from accumax._mining.masking import mask_hard_examples
from accumax._mining.negatives import Negatives, hard_negatives
from accumax._mining.pool import HardPool
from accumax._mining.selectors import Selection, Selector, hardest, random_hard
from accumax._mining.triplets import Triplets, mine_triplets
from accumax._optim.adagrad import adagrad
from accumax._optim.adamw import adamw
from accumax._optim.clipping import clip_by_global_norm, global_norm
from accumax._optim.half_precision import master_weights, stochastic_rounding
from accumax._optim.offload import offload
from accumax._optim.packed import Packed, pack
from accumax._sparse.row_sparse import RowSparse
from accumax._sparse.sparse_rows import partition_tables, sparse_rows
from accumax._split.microbatch import microbatch
from accumax._step.steps import apply_gradients, make_step
from accumax._tools.check_exact import check_exact
from accumax._tools.convert_state import convert_state
from accumax._tools.fit_size import fit_size
from accumax._tools.split_by_length import split_by_length
from accumax._window.accumulate import accumulate, accumulation_steps
from accumax._window.multi_steps import MultiSteps
from accumax._window.state import Window, has_updated, last_window, update_count

__version__ = "0.5.0"

__all__ = [
    "Fit",
    "GradInfo",
    "HardPool",
    "MultiSteps",
    "Negatives",
    "Packed",
    "RowSparse",
    "Selection",
    "Selector",
    "Triplets",
    "Window",
    "accumulate",
    "accumulation_steps",
    "adagrad",
    "adamw",
    "apply_gradients",
    "batch_grad",
    "check_exact",
    "chunked",
    "clip_by_global_norm",
    "convert_state",
    "fit_size",
    "global_norm",
    "hard_negatives",
    "hardest",
    "has_updated",
    "jit",
    "last_window",
    "make_step",
    "mask_hard_examples",
    "master_weights",
    "microbatch",
    "mine_triplets",
    "offload",
    "pack",
    "partition_tables",
    "random_hard",
    "sparse_rows",
    "split_by_length",
    "stochastic_rounding",
    "update_count",
]
