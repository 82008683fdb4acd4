"""Flax support. Importing this module also lets `flax.serialization` store a `Packed` and a `HardPool`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, Self, TypeVar, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from accumax._grad.batch_grad import BatchGrad, GradientFunction, batch_grad
from accumax._grad.call import GradCall, GradFn, GradInfo
from accumax._grad.destination import Destination
from accumax._grad.gradient import gradient
from accumax._mining.pool import HardPool
from accumax._optim.packed import Packed
from accumax._sparse.gradients import OVERWRITE_WITH_GRADIENT
from accumax._step.steps import apply_gradients
from accumax._util.checks import check_function
from accumax._util.trees import Argument, PyTree, TreeDef

try:
    from flax import serialization
    from flax.training import train_state
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"accumax.flax needs Flax ({error}). Install it with: pip install flax") from error

if TYPE_CHECKING:
    from flax import nnx

__all__ = ["TrainState", "module_grad", "module_step"]

Result = TypeVar("Result")


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, which updates through `accumax.apply_gradients` and takes extra arguments for it.

    `step` counts calls; `accumax.update_count(state)` counts updates.

    Examples:
        >>> tx = accumax.accumulate(optax.sgd(1.0), every_k=4)
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
        >>> state = state.apply_gradients(grads={"w": 2.0}, extra_args={"weight": 32, "flush": True})
        >>> float(state.params["w"])
        -2.0
    """

    def apply_gradients(
        self, *, grads: PyTree, extra_args: Mapping[str, Argument] | None = None, **fields: Argument
    ) -> Self:
        """Return the state after one call of the optimizer.

        Args:
            grads: The gradients.
            extra_args: Keyword arguments for the optimizer, such as `weight` and `flush`.
            **fields: Fields to replace, such as `batch_stats`.

        Returns:
            The next state.
        """
        overwritten = isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads
        own_grads, params = (grads["params"], self.params["params"]) if overwritten else (grads, self.params)
        params, opt_state = apply_gradients(self.tx, own_grads, self.opt_state, params, **(extra_args or {}))
        if overwritten:
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields)


def module_grad(
    loss_fn: Callable[..., PyTree], *, wrt: "nnx.filterlib.Filter" = None, **batch_grad_options: Argument
) -> GradFn:
    """Return `batch_grad` for an NNX module, as `nnx.value_and_grad` is `jax.value_and_grad` for one.

    Random streams, batch statistics and whatever else the loss writes to move on in place: in the module, and in any
    `nnx.Rngs` or other module among the arguments after the batch. Give the result to `module_step`, or call it under
    `nnx.jit` and give its gradients to `nnx.Optimizer.update`.

    With `exact=False` they move on from microbatch to microbatch. Every microbatch then sees the differentiated
    variables as they were before the call, and the last one's write to them is kept.

    Args:
        loss_fn: `loss_fn(module, batch, *args)`.
        wrt: Which variables to differentiate; by default `nnx.Param`.
        **batch_grad_options: The options of `batch_grad`, but for `has_state`: the state is the module's own.

    Returns:
        A function `(module, batch, *args, ...) -> (grads, GradInfo)`, with the keywords of `batch_grad`'s.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
        >>> grad_fn = module_grad(lambda model, x: model(x).mean(), microbatch_size=2)
        >>> grads, info = nnx.jit(grad_fn)(model, jnp.ones((8, 3)))
        >>> float(info.weight), int(model.layers[1].rngs.count[...])
        (8.0, 1)
    """
    check_function("loss_fn", loss_fn, "loss_fn(module, batch, *args)")
    if "has_state" in batch_grad_options:
        raise TypeError("module_grad takes no has_state=: the state is the module's own. Leave it out.")
    options = batch_grad(loss_fn, has_state=True, **batch_grad_options)
    from flax import nnx

    return _ModuleGrad(cast(BatchGrad, options).options, nnx.Param if wrt is None else wrt)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ModuleGrad(GradientFunction):
    """The loss of its options still takes the module.

    NNX lags behind new releases of JAX, and the rest of this file must not wait for it. So it is imported late.
    """

    wrt: "nnx.filterlib.Filter"

    def with_call(
        self,
        use: Callable[[GradCall], Result],
        params: PyTree,
        batch: PyTree,
        args: Sequence[Argument],
        keywords: Mapping[str, Argument],
    ) -> Result:
        from accumax._flax.modules import with_pure_call

        return with_pure_call(lambda call, _: use(call), self.options, self.wrt, params, batch, args, keywords)

    def __call__(
        self, module: "nnx.Module", batch: PyTree, *args: Argument, **keywords: Argument
    ) -> tuple[PyTree, GradInfo]:
        from accumax._flax.modules import Objects, with_pure_call

        def differentiate(call: GradCall, objects: Objects) -> tuple[PyTree, GradInfo]:
            grads, info = gradient(call, Destination(self.options.accumulator_dtype))
            objects.update(info.state)
            return grads, dataclasses.replace(info, state=None)

        return with_pure_call(differentiate, self.options, self.wrt, module, batch, args, keywords)


class _ModuleStep(Protocol):
    def __call__(
        self,
        module: "nnx.Module",
        optimizer: "nnx.Optimizer",
        batch: PyTree,
        /,
        *args: Argument,
        flush: ArrayLike = False,
        extra_args: Mapping[str, Argument] | None = None,
        **grad_fn_keywords: Argument,
    ) -> GradInfo: ...


def module_step(grad_fn: GradFn) -> _ModuleStep:
    """Return `make_step` for an NNX module and the stock `nnx.Optimizer`.

    Both move on in place, to the state that this would give, but with no second gradient and no stored update::

        grads, info = grad_fn(module, batch, *args, **grad_fn_keywords)
        optimizer.update(module, grads, weight=info.weight, value=info.loss, flush=flush, **extra_args)

    Args:
        grad_fn: What `module_grad` returned.

    Returns:
        A function `(module, optimizer, batch, *args, flush=False, extra_args=None, **grad_fn_keywords)` that returns
        the `GradInfo`. Jit it with `accumax.jit` or `nnx.jit`, and donate the first two arguments.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, accumax.accumulate(optax.sgd(1.0), every_k=4), wrt=nnx.Param)
        >>> grad_fn = module_grad(lambda model, x: model(x).mean(), microbatch_size=2)
        >>> step = nnx.jit(module_step(grad_fn), donate_argnums=(0, 1))
        >>> info = step(model, optimizer, jnp.ones((8, 3)), flush=True)
        >>> model.bias[...].tolist()
        [-1.0]
    """
    if not isinstance(grad_fn, _ModuleGrad):
        raise TypeError(
            f"grad_fn={grad_fn!r} does not take an NNX module. Pass what module_grad returned, with no nnx.jit or "
            "other wrapper around it; for a tree of parameters, use accumax.make_step."
        )
    from accumax._flax.modules import check_optimizer, step_in_place, with_pure_call

    sizes: set[int] = set()

    def step(
        module: "nnx.Module",
        optimizer: "nnx.Optimizer",
        batch: PyTree,
        /,
        *args: Argument,
        flush: ArrayLike = False,
        extra_args: Mapping[str, Argument] | None = None,
        **grad_fn_keywords: Argument,
    ) -> GradInfo:
        check_optimizer(optimizer, module, grad_fn.wrt)
        use = functools.partial(step_in_place, optimizer=optimizer, flush=flush, extra=extra_args or {}, sizes=sizes)
        return with_pure_call(use, grad_fn.options, optimizer.wrt, module, batch, args, grad_fn_keywords)

    return step


def _children(node: PyTree) -> tuple[dict[str, PyTree], TreeDef]:
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, treedef


def _save(node: PyTree) -> dict[str, PyTree]:
    return {name: serialization.to_state_dict(child) for name, child in _children(node)[0].items()}


def _restore(target: PyTree, saved: Mapping[str, PyTree]) -> PyTree:
    children, treedef = _children(target)
    problem = f"The checkpoint does not fit the {type(target).__name__} at {serialization.current_path()}"
    remedy = "Restore into one that is made from the same tree, with the same arguments."
    if set(saved) != set(children):
        raise ValueError(f"{problem}: it holds {sorted(saved)}, not {sorted(children)}. {remedy}")
    restored = treedef.unflatten([serialization.from_state_dict(x, saved[name], name) for name, x in children.items()])
    found, needed = ([np.shape(x) for x in jax.tree.leaves(tree)] for tree in (restored, target))
    if found != needed:
        raise ValueError(f"{problem}: it holds shapes {found}, not {needed}. {remedy}")
    return restored


for _container in (Packed, HardPool):
    serialization.register_serialization_state(_container, _save, _restore)
