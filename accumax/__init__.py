"""Optax transformations for batches, example pools and embedding tables that do not fit on the accelerator."""

from accumax import _moved as _moved
from accumax._accumulation.accumulate import accumulate
from accumax._accumulation.multi_steps import MultiSteps
from accumax._accumulation.state import Window, has_updated, last_window, update_count
from accumax._accumulation.window_length import accumulation_steps
from accumax._containers.packed import Packed, pack
from accumax._containers.row_sparse import RowSparse
from accumax._gradients.batch_grad import GradInfo, batch_grad
from accumax._gradients.chunked import chunked
from accumax._optimizers.adagrad import adagrad
from accumax._optimizers.adamw import adamw
from accumax._optimizers.clipping import clip_by_global_norm, global_norm
from accumax._optimizers.master_weights import master_weights
from accumax._optimizers.partition_tables import partition_tables
from accumax._optimizers.sparse_rows import sparse_rows
from accumax._optimizers.stochastic_rounding import stochastic_rounding
from accumax._selection.masking import mask_hard_examples
from accumax._selection.negatives import Negatives, hard_negatives
from accumax._selection.pool import HardPool
from accumax._selection.selectors import Selection, Selector, hardest, random_hard
from accumax._selection.triplets import Triplets, mine_triplets
from accumax._step.apply_gradients import apply_gradients
from accumax._step.check_exact import check_exact
from accumax._step.convert_state import convert_state
from accumax._step.fit_size import Fit, fit_size
from accumax._step.make_step import make_step
from accumax._step.split_by_length import split_by_length

__version__ = "0.3.0"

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
    "last_window",
    "make_step",
    "mask_hard_examples",
    "master_weights",
    "mine_triplets",
    "pack",
    "partition_tables",
    "random_hard",
    "sparse_rows",
    "split_by_length",
    "stochastic_rounding",
    "update_count",
]
