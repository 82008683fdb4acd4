"""The window: add a gradient, close if it is time, and make the next state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import FilledSum, Gradient, Gradients, refuse_overwritten
from accumax._sparse.row_sparse import RowSparse, is_sparse, map_values, sum_over_devices
from accumax._util.checks import check_count, is_traced, known, refuse_near_misses
from accumax._util.dtypes import is_narrow, scalar_dtype
from accumax._util.leading_axis import whole_rows
from accumax._util.protocol import check_inner_state
from accumax._util.sharding import Axes, are_unbound, describe_axes, match_type, varying_axes
from accumax._util.sums import Reduction, average
from accumax._util.trees import Argument, Path, PyTree, describe, flatten_named, is_absent
from accumax._util.xla import zero_if
from accumax._window.inner import Extras, Gate, Updates, Use, WindowUpdate, gated
from accumax._window.state import (
    AccumulateState,
    AnyTally,
    cleared,
    count_batch,
    empty_tally,
    has_open_window,
    kept_metrics,
    read_metrics,
    rounding_seed,
    smallest_weight,
    total_reductions,
    weigh_batch,
)
from accumax._window.sums import Accumulator, DenseSum, Storage

Accumulators: TypeAlias = dict[Path, Accumulator]
Item = TypeVar("Item")

_KEYWORDS = ("weight", "flush", "rescale_grad", "value")

EveryK = ArrayLike | Callable[[Array], ArrayLike]


def check_every_k(name: str, every_k: EveryK) -> None:
    """Refuse a bad length; of a schedule, the first. Later ones are traced, and no error can depend on them."""
    with jax.ensure_compile_time_eval():
        check_count(name, every_k(jnp.zeros((), jnp.int32)) if callable(every_k) else every_k)


def window_is_full(name: str, every_k: EveryK, batches: Array, updates: Array) -> Array:
    """Return whether `batches` reaches or passes the length of the window that follows `updates` updates."""
    k = every_k(updates) if callable(every_k) else every_k
    check_count(name, k)
    # As a float, a k that is meant to be endless cannot wrap round: the conversion back saturates.
    length = jnp.asarray(k if is_traced(k) else known(k))
    if length.dtype != batches.dtype:
        length = jnp.ceil(jnp.real(length).astype(float))
    return batches >= length.astype(batches.dtype)


def fixed_length(every_k: EveryK | None) -> float | None:
    """Return the length of every window, or None if it is scheduled, traced or left to a flush."""
    return None if every_k is None or callable(every_k) else known(every_k)


class OpenWindow(NamedTuple):
    """A window with the gradient of this call in it."""

    sums: Accumulators
    tally: AnyTally
    grads: Gradients
    extras: Extras  # Of this call.

    @property
    def flush(self) -> Array:
        return jnp.asarray(self.extras.given.get("flush", False), bool)

    @property
    def count_floor(self) -> float:
        """What the loss divides by where its count is 0, if it has a gradient even then. `make_step` says so."""
        return self.extras.given.get("count_floor", 0)

    def weight(self, total: AnyTally) -> Array:
        """Return what the sums are to be divided by. It is 0 if they hold nothing."""
        if not self.count_floor:
            return total.weight_sum
        return jnp.where((total.weight_sum == 0) & (total.value_sum != 0), self.count_floor, total.weight_sum)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Accumulation(WindowUpdate):
    """The options of `accumulate`, and its `update`."""

    inner: optax.GradientTransformationExtraArgs
    every_k: EveryK | None
    storage: Storage
    reduction: Literal["mean", "sum"] = "mean"
    skip_nonfinite: bool = False
    gate: Gate = "auto"
    metrics: Mapping[str, Reduction] = dataclasses.field(default_factory=dict)

    def init(self, params: PyTree) -> optax.OptState:
        inner_state = self._init_inner("accumulate", params)
        if lacking := kept_metrics(inner_state).items() - self.metrics.items():
            raise ValueError(
                f"A nested accumulate keeps the metrics {dict(lacking)}, but would get only those of each closing "
                "call. Give the outer one the same metrics=."
            )
        replicas = self.storage.replicas
        mesh, tally = replicas.mesh_for(params), empty_tally(scalar_dtype(jax.tree.leaves(params)), self.metrics)
        grad_sum, rows = self.storage.empty(params)
        return AccumulateState(
            mini_step=jnp.zeros((), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            updated=jnp.zeros((), bool),
            grad_sum=grad_sum,
            rows=rows,
            tally=jax.tree.map(lambda x: replicas.full(mesh, (), (), x, x.dtype), tally),
            last_tally=optax.tree.zeros_like(tally),
            inner_state=inner_state,
        )

    def _init_inner(self, who: str, params: PyTree) -> optax.OptState:
        refuse_overwritten(who, params, "Keep that collection out of the optimizer, as Flax's TrainState does.")
        check_inner_state(who, state := self.inner.init(params))
        return state

    def call(self, grads: Gradients, use: Use, extras: Extras) -> tuple[Updates, Use]:
        _check_own_gradients(grads, self.storage.replicas.axes)
        return self.close(self.add(grads, use.state, extras), use)

    def open_sums(self, state: AccumulateState, extra: Mapping[str, Argument]) -> dict[Path, Array]:
        """Return the dense sums that a backward pass may add into. It cannot take a batch back, nor weigh it anew."""
        if self.skip_nonfinite or {"weight", "rescale_grad"} & set(extra):
            return {}
        self.storage.replicas.check_state(state.tally.weight_sum)
        sums = {path: x for path, x in flatten_named(state.grad_sum)[0].items() if not is_absent(x)}
        is_stale = state.mini_step == 0
        return self._pass_over(sums, is_stale, lambda x: zero_if(is_stale, x))

    def _pass_over(self, sums: dict[Path, Item], needed: Array, fn: Callable[[Item], Item]) -> dict[Path, Item]:
        """Apply `fn`, which changes nothing unless it is `needed`, to sums that a backward pass adds into.

        XLA cannot fuse it with an addition inside a scan, so without a gate it would read and write them on every call.
        """

        def each(sums: dict[Path, Item]) -> dict[Path, Item]:
            return {path: fn(x) for path, x in sums.items()}

        return each(sums) if self.gate == "select" or not sums else run_if(needed, each, sums)

    def add(
        self, grads: Gradients, state: AccumulateState, extras: Extras, *, shared_weight: bool = False
    ) -> OpenWindow:
        """Add a call's gradient to the window. A `FilledSum` is one of the `open_sums`, which has it already.

        With `shared_weight`, the weight, value and metrics are those of all devices, so only one device counts them.
        """
        replicas, extra = self.storage.replicas, extras.given
        refuse_near_misses("accumulate", extra, (*_KEYWORDS, *["metrics"] * bool(self.metrics)))
        replicas.check_flush(extra.get("flush", False))
        sums = self.storage.open(state, grads)
        finite = grads.all_finite() if self.skip_nonfinite else True
        batch = weigh_batch(
            state.tally.weight_sum.dtype,
            extra.get("weight", 1),
            extra.get("rescale_grad", 1),
            replicas.everywhere(finite) if shared_weight and self.skip_nonfinite else finite,
            extra.get("value"),
            extra.get("metrics") or {},
            extra.get("count_floor", 0),
        )
        tally = replicas.each(lambda tally: count_batch(tally, batch), state.tally)
        for leaf in grads:
            if isinstance(old := sums.get(leaf.path), DenseSum) and isinstance(leaf.grad, FilledSum):
                sums[leaf.path] = old.holding(leaf.grad.total)
            elif old is not None:
                sums[leaf.path] = old.add(leaf, batch.scale, rounding_seed(state))
        return OpenWindow(sums, replicas.on_first(tally, state.tally) if shared_weight else tally, grads, extras)

    def close(self, window: OpenWindow, use: Use) -> tuple[Updates, Use]:
        """Run the inner optimizer if the window is full or flushed, and return the next state."""
        state: AccumulateState = use.state
        calls, closes = optax.safe_increment(state.mini_step), window.flush
        if self.every_k is not None:
            closes |= window_is_full("every_k", self.every_k, calls, state.gradient_step)
        for accumulator in window.sums.values():
            closes |= accumulator.overflows()

        # The total is the tally of all devices. It means nothing unless the window closes.
        inner, total = use._replace(state=state.inner_state), window.tally
        if self.storage.replicas.axes:
            updates, (inner, total), sums = self._close_on_all_devices(window, closes, inner, state.last_tally)
        else:
            updates, inner, sums = self._close_alone(window, closes, inner)

        ran = closes & _has_work(window, total, state.inner_state)
        grad_sum, rows = self.storage.store(state, window.grads, sums, closes)
        last = jax.tree.map(lambda new, old: jnp.where(closes, new, old), total, state.last_tally)
        return updates, inner._replace(
            state=AccumulateState(
                mini_step=jnp.where(closes, 0, calls),
                gradient_step=jnp.where(ran, optax.safe_increment(state.gradient_step), state.gradient_step),
                updated=ran,
                grad_sum=grad_sum,
                rows=rows,
                tally=jax.tree.map(match_type, cleared(window.tally, closes), state.tally),
                last_tally=jax.tree.map(match_type, last, state.last_tally),
                inner_state=inner.state,
            )
        )

    def _close_alone(self, window: OpenWindow, closes: Array, inner: Use) -> tuple[Updates, Use, Accumulators]:
        def run(means: Accumulators, inner: Use) -> tuple[Updates, Use, Accumulators]:
            updates, inner = self._run_inner(window, _gradients(means), window.tally, inner)
            return updates, inner, {path: x.closed() for path, x in means.items()}

        divisor = self._divisor(window.weight(window.tally), closes)
        means = {path: x.divided(divisor) for path, x in window.sums.items()}
        filled = [path for path, grad, _ in window.grads if isinstance(grad, FilledSum) and not is_narrow(grad.total)]
        in_place = {path: window.sums[path] for path in filled}
        means |= self._pass_over(in_place, closes, lambda x: x.divided(divisor))
        return gated(closes & _has_work(window, window.tally, inner.state), run, means, inner, self.gate)

    def _close_on_all_devices(
        self, window: OpenWindow, closes: Array, inner: Use, like: AnyTally
    ) -> tuple[Updates, tuple[Use, AnyTally], Accumulators]:
        """The total weight comes out of the same all-reduce as the sums, so it can only open a second gate."""

        def pool(sums: Accumulators, carry: tuple[Use, AnyTally]) -> tuple[Updates, tuple[Use, AnyTally], Accumulators]:
            pooled, total = _pool(_gradients(sums), window.tally, self.storage.replicas.axes)

            def run(pooled: Updates, inner: Use) -> tuple[Updates, Use, Updates]:
                means = map_values(lambda x: average(x, self._divisor(window.weight(total), closes)), pooled)
                return *self._run_inner(window, means, total, inner), pooled

            updates, inner, pooled = gated(_has_work(window, total, carry[0].state), run, pooled, carry[0], self.gate)
            closed = {path: x.closed(pooled[path]) for path, x in sums.items()}
            return updates, (inner, jax.tree.map(match_type, total, like)), closed

        return gated(closes, pool, window.sums, (inner, like), "loop")

    def _divisor(self, weight: Array, closes: Array) -> Array:
        """A traced weight cannot be refused. If all are so small that the sum has lost its terms, the mean is NaN."""
        weight = jnp.where((weight > 0) & (weight < smallest_weight(weight.dtype)), jnp.nan, weight)
        return jnp.where(closes & (self.reduction == "mean"), weight, 1)

    def _run_inner(self, window: OpenWindow, means: Updates, total: AnyTally, inner: Use) -> tuple[Updates, Use]:
        """Run it with the keywords of the closing call, and the window's weight, value and metrics for its own."""
        given, offered = window.extras
        offers = {"weight": total.weight_sum, "flush": given.get("flush", False)}
        if given.get("value") is not None:
            mean = average(total.value_sum, window.weight(total) if window.count_floor else total.value_weight)
            offers["value"] = mean if self.reduction == "mean" else mean * window.weight(total)
        if window.count_floor:
            offers["count_floor"] = window.count_floor
        if self.metrics:
            offers["metrics"] = {**given["metrics"], **read_metrics(total)}
        if made_dense := [x.path for x in window.grads if is_sparse(x.grad) and not is_sparse(means[x.path])]:
            offers["made_dense"] = made_dense  # So that `sparse_rows` leaves the other rows alone.
        others = {name: x for name, x in given.items() if name != "rescale_grad"}
        return inner.run_inner(self.inner, window.grads, means, Extras(others, offered).offering(**offers))


def _has_work(window: OpenWindow, total: AnyTally, inner_state: optax.OptState) -> Array:
    """A flush must reach a nested window even when this one has nothing to add to it."""
    return (window.weight(total) > 0) | (window.flush & has_open_window(inner_state))


def _gradients(accumulators: Accumulators) -> Updates:
    return {path: accumulator.gradient() for path, accumulator in accumulators.items()}


def _pool(sums: Updates, tally: AnyTally, axes: Axes) -> tuple[Updates, AnyTally]:
    """Add up every device's sums, and reduce its tally, in what XLA joins into one all-reduce."""

    def sum_of_entries(x: Gradient) -> Gradient:
        return RowSparse(x.ids, whole_rows(x.values), x.num_rows) if isinstance(x, RowSparse) else x.sum(axis=0)

    # XLA joins all-reduces only if they have one dtype, so the counts are summed as floats like the weights.
    wide, reductions = jax.tree.map(lambda x: x.astype(tally.weight_sum.dtype), tally), total_reductions(tally)
    if are_unbound(axes):
        sums = jax.tree.map(sum_of_entries, sums, is_leaf=is_sparse)
        pooled = jax.tree.map(lambda x, how: getattr(jnp, how)(x), wide, reductions)
    else:
        sums = sum_over_devices(jax.tree.map(lambda x: x[0], sums), axes)
        pooled = jax.tree.map(lambda x, how: getattr(lax, f"p{how}")(x[0], axes), wide, reductions)
    return sums, jax.tree.map(lambda x, like: x.astype(like.dtype), pooled, tally)


def _check_own_gradients(grads: Gradients, axes: Axes) -> None:
    """Refuse a gradient that JAX has already summed over devices: it would count once for each."""
    for leaf in grads:
        if leaf.is_trained and not set(axes) <= varying_axes(leaf.grad):
            raise ValueError(
                f"{describe_axes(axes)} needs each device's own gradient, but {describe(leaf.path, 'grads')} is not "
                "varying along it. Give batch_grad the same axis_name and join the two with make_step. Or, inside "
                "jax.shard_map, differentiate with respect to jax.lax.pcast(params, axis_name, to='varying'). If the "
                "gradient is reduced already (batch_grad(axis_name=...), pmap, check_vma=False), leave axis_name out."
            )
