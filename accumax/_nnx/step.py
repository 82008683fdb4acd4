"""The step of `make_step`, on a module and an `nnx.Optimizer`."""

import dataclasses
from collections.abc import Mapping

from flax import nnx
from jax.typing import ArrayLike

from accumax._base.trees import Argument, PyTree, describe_all
from accumax._gradients.call import Call
from accumax._gradients.info import GradInfo
from accumax._nnx.modules import Objects
from accumax._step.make_step import Update, take_step


def check_optimizer(optimizer: object, module: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass nnx.Optimizer(module, tx, wrt=nnx.Param).")
    if lacking := nnx.to_flat_state(nnx.state(module, nnx.All(optimizer.wrt, nnx.Not(wrt)))).paths:
        raise ValueError(
            f"The optimizer updates {describe_all([tuple(map(str, x)) for x in lacking], 'module')}, which module_grad "
            f"does not differentiate with wrt={wrt!r}. Give both the same wrt=."
        )


def step_in_place(
    call: Call, objects: Objects, optimizer: nnx.Optimizer, flush: ArrayLike, extra: Mapping[str, Argument]
) -> GradInfo:
    module = objects.nodes[0]

    def operands(grads: PyTree, info: GradInfo) -> tuple[PyTree, PyTree]:
        # As `nnx.Optimizer.update` does, start from what the loss wrote, and take the variables out of their boxes.
        objects.update(info.state)
        return nnx.as_pure(grads), nnx.as_pure(nnx.state(module, optimizer.wrt))

    update = Update(optimizer.tx, nnx.as_pure(optimizer.opt_state), flush, nnx.as_pure(dict(extra)))
    params, opt_state, info = take_step(call, update, operands=operands)
    nnx.update(module, params)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))
    optimizer.step[...] += 1
    return dataclasses.replace(info, state=None)
