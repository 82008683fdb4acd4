"""What `accumulate` does on each call: add a gradient, close the window if it is time, and make the next state."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import Gradients, refuse_overwritten
from accumax._sparse.row_sparse import map_values
from accumax._util.averages import Reduction, average
from accumax._util.checks import check_count, is_traced, known, warn_of_near_misses
from accumax._util.dtypes import is_narrow, scalar_dtype
from accumax._util.protocol import as_wrapper_needs, refuse_outermost_inside, states_with
from accumax._util.sharding import match_type
from accumax._util.trees import Argument, Path, PyTree, flatten_named, is_absent
from accumax._util.xla import zero_if
from accumax._window.gate import Gate, Updates, gated
from accumax._window.inner import Extras, Updating, Use, Windowed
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
    total_reductions,
    weigh_batch,
)
from accumax._window.sums import Accumulator, DenseSum, Storage, warn_of_missing_gradients

Accumulators: TypeAlias = dict[Path, Accumulator]
Sum = TypeVar("Sum")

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

    trained: Accumulators
    idle: Accumulators  # Of the leaves that have no gradient on this call.
    tally: AnyTally
    added: Collection[Path]  # The sums that the backward pass has added into.
    grads: Gradients
    extra: Mapping[str, Argument]  # The keywords of this call.

    @property
    def flush(self) -> Array:
        return jnp.asarray(self.extra.get("flush", False), bool)


class Closed(NamedTuple):
    """What comes out of the gate."""

    updates: Updates
    sums: Accumulators
    total: AnyTally  # The tally of all devices. It means nothing unless the window closed.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Accumulation(Windowed):
    inner: optax.GradientTransformationExtraArgs
    every_k: EveryK | None
    storage: Storage
    reduction: Literal["mean", "sum"]
    skip_nonfinite: bool
    gate: Gate
    metrics: Mapping[str, Reduction]

    def init(self, params: PyTree) -> AccumulateState:
        refuse_overwritten(
            "accumulate", params, "Keep that collection out of the optimizer, as Flax's TrainState does."
        )
        inner_state = self.inner.init(params)
        refuse_outermost_inside("accumulate", inner_state)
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

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        weight: ArrayLike = 1,
        flush: ArrayLike = False,
        rescale_grad: ArrayLike = 1,
        **extra: Argument,
    ) -> tuple[PyTree, optax.OptState]:
        grads = Gradients(updates, params)
        extra |= {"weight": weight, "flush": flush, "rescale_grad": rescale_grad}
        results, (state,) = self.call(grads, Updating(state), Extras(extra))
        return as_wrapper_needs(grads.tree(results), updates), state

    def call(self, grads: Gradients, use: Use, extras: Extras) -> tuple[Updates, Use]:
        self.storage.replicas.check_own_gradients(grads)
        return self.close(self.add(grads, use.state, extras.given), use)

    def open_sums(self, state: AccumulateState, extra: Mapping[str, Argument]) -> dict[Path, Array]:
        """Return the dense sums that a backward pass may add into. It cannot take a batch back, nor weigh it anew."""
        if self.skip_nonfinite or {"weight", "rescale_grad"} & set(extra):
            return {}
        self.storage.replicas.check_state(state.tally.weight_sum)
        sums = {path: x for path, x in flatten_named(state.grad_sum)[0].items() if not is_absent(x)}
        is_stale = state.mini_step == 0
        return self._pass_over(sums, is_stale, lambda x: zero_if(is_stale, x))

    def _pass_over(self, sums: dict[Path, Sum], needed: Array, fn: Callable[[Sum], Sum]) -> dict[Path, Sum]:
        """Apply `fn`, which changes nothing unless it is `needed`, to sums that a backward pass adds into.

        XLA cannot fuse it with an addition inside a scan, so without a gate it would read and write them on every call.
        """

        def each(sums: dict[Path, Sum]) -> dict[Path, Sum]:
            return {path: fn(x) for path, x in sums.items()}

        return each(sums) if self.gate == "select" or not sums else run_if(needed, each, sums)

    def add(
        self,
        grads: Gradients,
        state: AccumulateState,
        extra: Mapping[str, Argument],
        *,
        added: Collection[Path] = (),
        shared_weight: bool = False,
    ) -> OpenWindow:
        """Add a call's gradient to the window.

        Args:
            grads: The gradient. At the paths `added` it is one of the `open_sums`, which has the gradient in it.
            state: The state before this call.
            extra: The keywords of this call.
            added: See `grads`.
            shared_weight: The weight, value and metrics are those of all devices together, so one device counts them.
        """
        replicas = self.storage.replicas
        warn_of_near_misses("accumulate", extra, (*_KEYWORDS, *["metrics"] * bool(self.metrics)))
        replicas.check_flush(extra.get("flush", False))
        replicas.check_state(state.tally.weight_sum)
        self.storage.check_rows_fit(state, grads)
        finite = grads.all_finite() if self.skip_nonfinite else True
        batch = weigh_batch(
            state.tally.weight_sum.dtype,
            extra.get("weight", 1),
            extra.get("rescale_grad", 1),
            replicas.everywhere(finite) if shared_weight and self.skip_nonfinite else finite,
            extra.get("value"),
            extra.get("metrics") or {},
        )
        tally = replicas.each(lambda tally: count_batch(tally, batch), state.tally)

        idle, trained = self.storage.open(state, grads), {}
        warn_of_missing_gradients(grads, list(idle), self.storage.capacity.every_k)
        for leaf in grads:
            if leaf.is_trained and leaf.path in idle:
                old = idle.pop(leaf.path)
                if isinstance(old, DenseSum) and leaf.path in added:
                    trained[leaf.path] = old.holding(leaf.grad)
                else:
                    trained[leaf.path] = old.add(leaf, batch.scale, rounding_seed(state))
        tally = replicas.on_first(tally, state.tally) if shared_weight else tally
        return OpenWindow(trained, idle, tally, added, grads, extra)

    def close(self, window: OpenWindow, use: Use) -> tuple[Updates, Use]:
        """Run the inner optimizer if the window is full or flushed, and return the next state."""
        state: AccumulateState = use.state
        closes, inner = self._closes(window, state), use._replace(state=state.inner_state)
        if self.storage.replicas.axes:
            closed, inner = self._close_on_all_devices(window, closes, inner, state.last_tally)
        else:
            closed, inner = self._close_alone(window, closes, inner)
        return closed.updates, inner._replace(state=self._next_state(state, window, closes, closed, inner.state))

    def _closes(self, window: OpenWindow, state: AccumulateState) -> Array:
        calls = optax.safe_increment(state.mini_step)
        closes = window.flush
        if self.every_k is not None:
            closes |= window_is_full("every_k", self.every_k, calls, state.gradient_step)
        for accumulator in window.trained.values():
            closes |= accumulator.overflows()
        return closes

    def _close_alone(self, window: OpenWindow, closes: Array, inner: Use) -> tuple[Closed, Use]:
        def run(means: Accumulators, inner: Use) -> tuple[Updates, Use, Accumulators]:
            updates, inner = self._run_inner(window, _gradients(means), window.tally, inner)
            return updates, inner, {path: x.closed() for path, x in means.items()}

        divisor = self._divisor(window.tally, closes)
        means = {path: x.divided(divisor) for path, x in window.trained.items()}
        in_place = {
            path: x
            for path, x in window.trained.items()
            if path in window.added and not is_narrow(jax.tree.leaves(x)[0])
        }
        means |= self._pass_over(in_place, closes, lambda x: x.divided(divisor))
        updates, inner, sums = gated(
            closes & _has_work(window, window.tally, inner.state), run, means, inner, self.gate
        )
        return Closed(updates, sums, window.tally), inner

    def _close_on_all_devices(
        self, window: OpenWindow, closes: Array, inner: Use, like: AnyTally
    ) -> tuple[Closed, Use]:
        """The total weight comes out of the same all-reduce as the sums, so it can only open a second gate."""

        def pool(sums: Accumulators, carry: tuple[Use, AnyTally]) -> tuple[Updates, tuple[Use, AnyTally], Accumulators]:
            pooled, total = self.storage.replicas.pool(_gradients(sums), window.tally, total_reductions(window.tally))

            def run(pooled: Updates, inner: Use) -> tuple[Updates, Use, Updates]:
                means = map_values(lambda x: average(x, self._divisor(total, closes)), pooled)
                return *self._run_inner(window, means, total, inner), pooled

            updates, inner, pooled = gated(_has_work(window, total, carry[0].state), run, pooled, carry[0], self.gate)
            closed = {path: x.closed(pooled[path]) for path, x in sums.items()}
            return updates, (inner, jax.tree.map(match_type, total, like)), closed

        updates, (inner, total), sums = gated(closes, pool, window.trained, (inner, like), "loop")
        return Closed(updates, sums, total), inner

    def _divisor(self, total: AnyTally, closes: Array) -> Array:
        return jnp.where(closes & (self.reduction == "mean"), total.weight_sum, 1)

    def _run_inner(self, window: OpenWindow, means: Updates, total: AnyTally, inner: Use) -> tuple[Updates, Use]:
        keywords = self._inner_keywords(window.extra, total, inner.state)
        return inner.run_inner(self.inner, window.grads, means, Extras(keywords, (*_KEYWORDS, "metrics")))

    def _next_state(
        self, state: AccumulateState, window: OpenWindow, closes: Array, closed: Closed, inner_state: optax.OptState
    ) -> AccumulateState:
        ran = closes & _has_work(window, closed.total, state.inner_state)
        idle = {path: run_if(closes, lambda x: x.closed(), x, select=True) for path, x in window.idle.items()}
        grad_sum, rows = self.storage.store(state, window.grads, closed.sums | idle, closes)
        last = jax.tree.map(lambda new, old: jnp.where(closes, new, old), closed.total, state.last_tally)
        return AccumulateState(
            mini_step=jnp.where(closes, 0, optax.safe_increment(state.mini_step)),
            gradient_step=jnp.where(ran, optax.safe_increment(state.gradient_step), state.gradient_step),
            updated=ran,
            grad_sum=grad_sum,
            rows=rows,
            tally=jax.tree.map(match_type, cleared(window.tally, closes), state.tally),
            last_tally=jax.tree.map(match_type, last, state.last_tally),
            inner_state=inner_state,
        )

    def _inner_keywords(
        self, extra: Mapping[str, Argument], total: AnyTally, inner_state: optax.OptState
    ) -> dict[str, Argument]:
        """Return the keywords of the closing call, with the window's weight and value in place of its own."""
        keywords = {name: x for name, x in extra.items() if name not in ("weight", "flush", "rescale_grad")}
        # Optax's line searches refuse any argument that their `value_fn` does not take.
        if "value_fn" not in extra or states_with(inner_state, "mini_step"):
            keywords |= {"weight": total.weight_sum, "flush": extra.get("flush", False)}
        if extra.get("value") is not None:
            mean = average(total.value_sum, total.value_weight)
            keywords["value"] = mean if self.reduction == "mean" else mean * total.weight_sum
        if self.metrics:
            keywords["metrics"] = {**extra["metrics"], **read_metrics(total)}
        return keywords


def _has_work(window: OpenWindow, total: AnyTally, inner_state: optax.OptState) -> Array:
    """A flush must reach a nested window even when this one has nothing to add to it."""
    return (total.weight_sum > 0) | (window.flush & has_open_window(inner_state))


def _gradients(accumulators: Accumulators) -> Updates:
    return {path: accumulator.gradient() for path, accumulator in accumulators.items()}
