"""Optax transformations for batches, example pools and embedding tables that do not fit on the accelerator."""

from accumax._accumulation.accumulate import accumulate
from accumax._accumulation.multi_steps import MultiSteps
from accumax._accumulation.state import has_updated, last_window, update_count
from accumax._accumulation.window_length import accumulation_steps
from accumax._containers.packed import Packed, pack
from accumax._containers.row_sparse import RowSparse, global_norm
from accumax._gradients.batch_grad import GradInfo, batch_grad
from accumax._gradients.chunked import chunked
from accumax._optimizers.adagrad import adagrad
from accumax._optimizers.adamw import adamw
from accumax._optimizers.master_weights import master_weights
from accumax._optimizers.sparse_rows import sparse_rows
from accumax._selection.masking import mask_hard_examples
from accumax._selection.pool import HardPool
from accumax._selection.selectors import Selection, hardest, random_hard

__all__ = [
    "GradInfo",
    "HardPool",
    "MultiSteps",
    "Packed",
    "RowSparse",
    "Selection",
    "accumulate",
    "accumulation_steps",
    "adagrad",
    "adamw",
    "batch_grad",
    "chunked",
    "global_norm",
    "hardest",
    "has_updated",
    "last_window",
    "mask_hard_examples",
    "master_weights",
    "pack",
    "random_hard",
    "sparse_rows",
    "update_count",
]
