"""The modules that classes were released in. A pickle names a class by its module, so these must still import."""

import sys
import types

from accumax._fit.report import Fit
from accumax._grad.call import GradInfo
from accumax._mining.masking import MaskHardExamplesState
from accumax._mining.negatives import Negatives
from accumax._mining.pool import HardPool
from accumax._mining.selectors import Selection, TopK
from accumax._mining.triplets import Triplets
from accumax._optim.clipping import ClipState
from accumax._optim.half_precision import MasterWeightsState, StochasticRoundingState
from accumax._optim.packed import Packed
from accumax._optim.quantized import Quantized
from accumax._sparse.row_buffers import RowBufferState, RowSumState
from accumax._sparse.row_sparse import RowSparse
from accumax._util.packed_layout import Buffer, Layout, Tensor
from accumax._util.trees import _Namesake
from accumax._window.state import AccumulateState, MetricTally, Tally, Window

_MOVED = {
    "_accumulation.row_buffer": [RowBufferState, RowSumState],
    "_accumulation.state": [AccumulateState, Window],
    "_accumulation.tally": [Tally, MetricTally],
    "_base.order": [MaskHardExamplesState],
    "_base.trees": [_Namesake],
    "_containers.layout": [Buffer, Layout, Tensor],
    "_containers.packed": [Packed],
    "_containers.row_sparse": [RowSparse],
    "_gradients.batch_grad": [GradInfo],
    "_gradients.info": [GradInfo],
    "_optimizers.clipping": [ClipState],
    "_optimizers.master_weights": [MasterWeightsState],
    "_optimizers.quantized": [Quantized],
    "_optimizers.stochastic_rounding": [StochasticRoundingState],
    "_selection.masking": [MaskHardExamplesState],
    "_selection.negatives": [Negatives],
    "_selection.pool": [HardPool],
    "_selection.selectors": [Selection, TopK],
    "_selection.triplets": [Triplets],
    "_step.fit_size": [Fit],
}


def _provide(module: str, **classes: type) -> None:
    name = f"accumax.{module}"
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(classes)


for _module, _classes in _MOVED.items():
    _provide(_module, **{cls.__name__: cls for cls in _classes})
_provide("_accumulation.held_rows", HeldRows=RowBufferState)
