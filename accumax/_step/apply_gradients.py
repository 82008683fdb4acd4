"""`apply_gradients`: an optimizer's update and its application, as one."""

import optax

from accumax._accumulation.uses import Applying, Extras
from accumax._base.checks import checked_transform
from accumax._base.sharding import as_model, trainable
from accumax._base.trees import Argument, PyTree
from accumax._containers.gradients import refuse_overwritten

OVERWRITE_REMEDY = "Use accumax.flax.TrainState, which stores such values as they are."


def apply_gradients(
    tx: optax.GradientTransformation, grads: PyTree, opt_state: optax.OptState, params: PyTree, **extra: Argument
) -> tuple[PyTree, optax.OptState]:
    """Return the parameters and the state after one call of an optimizer.

    It computes::

        updates, opt_state = tx.update(grads, opt_state, params, **extra)
        params = optax.apply_updates(params, updates)

    Where `tx` is an `accumulate` or an `accumax.MultiSteps`, no update is ever stored, and a call that closes no
    window touches neither the parameters nor the inner optimizer.

    Args:
        tx: Any transformation.
        grads: The gradients. A leaf whose gradient is None does not move.
        opt_state: The state of `tx`.
        params: The parameters. Leaves that are not arrays come back as they are.
        **extra: Keyword arguments for `tx.update`, such as `weight` and `flush`.

    Returns:
        The new parameters and the new state, with the dtypes that they came with. Donate both under `jax.jit`, from
        a function that takes and returns them in the same order: JAX pairs buffers by position, and otherwise copies.

    Examples:
        >>> tx = accumax.accumulate(optax.sgd(1.0), every_k=4)
        >>> params, opt_state = apply_gradients(tx, 2.0, tx.init(0.0), 0.0, weight=32, flush=True)
        >>> float(params)
        -2.0
    """
    checked_transform("tx", tx)
    refuse_overwritten("an optimizer", params, OVERWRITE_REMEDY)
    return apply_to_model(tx, grads, opt_state, params, Extras(extra))


def apply_to_model(
    tx: optax.GradientTransformation,
    grads: PyTree,
    opt_state: optax.OptState,
    model: PyTree,
    extras: Extras,
) -> tuple[PyTree, optax.OptState]:
    params, opt_state = Applying(trainable(model), opt_state).run(tx, grads, extras)
    return as_model(params, model), opt_state
