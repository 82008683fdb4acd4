"""`accumax.jit`: `jax.jit`, within a budget of memory."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

from accumax._fit.arguments import Call, StaticPlaces, with_static_hidden, with_static_shown
from accumax._fit.fitting import Fitting
from accumax._fit.memory import as_they_will_stay
from accumax._fit.report import Fit
from accumax._util.checks import check_function, is_traced, optional_bytes
from accumax._util.nnx_objects import as_states, moved_on, nnx_objects, on_copies
from accumax._util.trees import Argument, PyTree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

with eval_context():
    _NO_TRACE = get_opaque_trace_state()


@overload
def jit(
    fun: Callable[Arguments, Result], *, memory: float | str | None = None, **options: Argument
) -> "Jitted[Arguments, Result]": ...


@overload
def jit(
    *, memory: float | str | None = None, **options: Argument
) -> "Callable[[Callable[Arguments, Result]], Jitted[Arguments, Result]]": ...


def jit(fun: Callable[..., PyTree] | None = None, *, memory: float | str | None = None, **options: Argument) -> PyTree:
    """Return `jax.jit(fun)`, compiled so that it stays within `memory` on each device.

    If the plain program fits, that is what runs. Otherwise accumax finds the batch among the arguments, and chooses the
    setting of `accumax.microbatch` that fits with the fewest multiplications. The results are the same up to rounding.
    It plans once for each signature, and the first call logs its choice to the logger `"accumax"`, at level INFO.

    NNX objects move on as under `nnx.jit`. Leaves that are neither arrays nor numbers are static, as are the numbers
    inside an Equinox module.

    Args:
        fun: Any function, such as a whole training step. Leave it out to get a decorator.
        memory: Bytes, or a string such as `"20GiB"`, for the arguments, the constants, the results and the scratch
            together. By default it is what the arguments' device can still give; on a CPU, what the machine can.
        **options: Those of `jax.jit`. Donate the state, so that its new value reuses its memory.

    Returns:
        A function like that of `jax.jit`. Its method `plan(*args, **kwargs)` takes arrays or their shapes, runs
        nothing, and returns a `Fit`, which says what was chosen and where the memory goes.

    Raises:
        ValueError: On a call, before anything runs or is donated, if nothing fits. The message gives the least memory
            that is needed, where it goes, and the remedies that are left.

    Examples:
        >>> @jit(memory="1MiB")
        ... def gradient(w, x):
        ...     return jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w.T).mean())(w)
        >>> w, x = jnp.ones((4, 256)), jnp.ones((4096, 4))  # x @ w alone takes 4 MiB.
        >>> gradient(w, x).shape
        (4, 256)
        >>> gradient.plan(w, x).peak_bytes <= 2**20
        True
    """
    budget = optional_bytes("memory", memory)
    return functools.partial(Jitted, memory=budget, options=options) if fun is None else Jitted(fun, budget, options)


class _Recent(NamedTuple):
    glance: tuple[object, ...]
    fitting: Fitting


class Jitted(Generic[Arguments, Result]):
    """What `accumax.jit` returns."""

    def __init__(self, fun: Callable[Arguments, Result], memory: int | None, options: dict[str, Argument]) -> None:
        check_function("fun", fun, "a function, or memory= and the options of jax.jit by name for a decorator")
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._memory = fun, memory
        self._options = {False: options, True: options | _with_states_first(options)}  # Without NNX objects, and with.
        self._plain: dict[bool, PyTree] = {
            x: jax.jit(self._pure(has_objects=x), **options) for x, options in self._options.items()
        }
        self._static = StaticPlaces(fun, options)
        self._fittings: dict[Hashable, Fitting] = {}
        self._recent: _Recent | None = None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        glance = (get_opaque_trace_state(), *self._static.call(args, kwargs).glance())
        if (recent := self._recent) and recent.glance == glance:
            # The results of a step have the very same types and shardings every time, which compare far quicker than
            # equal ones do. So the next call is compared with this one, and not with the first.
            self._recent = _Recent(glance, recent.fitting)
            return recent.fitting.jitted(*args, **kwargs)
        if jax.config.values["jax_disable_jit"]:
            return self._fun(*args, **kwargs)
        with self.prepared(args, kwargs) as (pure, has_objects):
            fitting = self.fitting(pure, has_objects)
            result = fitting.jitted(*pure.args, **pure.kwargs)
            if fitting.has_static_results:
                result = with_static_shown(result)
            elif not has_objects and glance[1:] == pure.glance() and glance[0] == _NO_TRACE:
                self._recent = _Recent(glance, fitting)
            return moved_on(result) if has_objects else result

    def plan(self, *args: Argument, **kwargs: Argument) -> Fit:
        """Return what a call with these arguments, or with arrays of these shapes, would run. Nothing is allocated."""
        with self.prepared(args, kwargs) as (pure, has_objects):
            if any(map(is_traced, pure.leaves)):
                raise TypeError("plan got traced arguments. Call it outside jax.jit, on arrays or on their shapes.")
            with eval_context():
                return self.fitting(pure, has_objects).fit(pure)

    def trace(self, *args: Argument, **kwargs: Argument) -> jax.stages.Traced:
        """Trace the chosen program, as the method of `jax.jit` does."""
        with self.prepared(args, kwargs) as (pure, has_objects):
            return self.fitting(pure, has_objects).jitted.trace(*pure.args, **pure.kwargs)

    def lower(self, *args: Argument, **kwargs: Argument) -> jax.stages.Lowered:
        """Lower the chosen program, as the method of `jax.jit` does."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Argument, **kwargs: Argument) -> PyTree:
        with self.prepared(args, kwargs) as (pure, has_objects):
            shapes = with_static_shown(self._plain[has_objects].eval_shape(*pure.args, **pure.kwargs))
            return shapes[1] if has_objects else shapes

    def clear_cache(self) -> None:
        """Forget the plans and the compiled programs."""
        self._fittings, self._recent = {}, None
        for plain in self._plain.values():
            plain.clear_cache()

    def __get__(self, instance: object, owner: type | None = None) -> "Self | Method":
        return self if instance is None else Method(self, instance)

    def plain(self, has_objects: bool) -> PyTree:
        """Return the function under `jax.jit`, for a prepared call."""
        return self._plain[has_objects]

    def without_donation(self) -> "Jitted[Arguments, Result]":
        options = {name: x for name, x in self._options[False].items() if not name.startswith("donate_")}
        return Jitted(self._fun, self._memory, options)

    @contextlib.contextmanager
    def prepared(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Iterator[tuple[Call, bool]]:
        """Give a call whose arguments `jax.jit` can take, and whether there were NNX objects among them."""
        call = self._static.call(args, kwargs)
        has_objects = bool(nnx_objects(values := list(call.dynamic.values())))
        with as_states(values) if has_objects else contextlib.nullcontext(values) as states:
            call = call.with_values(with_static_hidden(states))
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in call.leaves):
                call = self._static.call(*as_they_will_stay(self._plain[has_objects], call.args, call.kwargs))
            yield call, has_objects

    def fitting(self, call: Call, has_objects: bool) -> Fitting:
        """Return the plan for a prepared call."""
        is_inside = get_opaque_trace_state() != _NO_TRACE or any(map(is_traced, call.leaves))
        if (key := (call.signature(), is_inside)) not in self._fittings:
            fitting = Fitting(self._plain[has_objects], self._options[has_objects], call, is_inside)
            fitting.choose(call, self._memory)
            self._fittings[key] = fitting
        return self._fittings[key]

    def _pure(self, has_objects: bool) -> Callable[..., PyTree]:
        """Return the function, for prepared arguments. With NNX objects it returns their new states, and its result."""

        @functools.wraps(self._fun, updated=())
        def pure(*args: Argument, **kwargs: Argument) -> PyTree:
            call = self._static.call(args, kwargs)

            def result_for(values: list[Argument]) -> PyTree:
                own = call.with_values(values)
                return self._fun(*own.args, **own.kwargs)  # pyright: ignore[reportCallIssue]

            values = with_static_shown(list(call.dynamic.values()))
            return with_static_hidden(on_copies(result_for, values) if has_objects else result_for(values))

        return pure


def _with_states_first(options: dict[str, Argument]) -> dict[str, Argument]:
    return {"out_shardings": (None, options["out_shardings"])} if "out_shardings" in options else {}


class Method:
    """A jitted function that is bound to an instance, in `plan` and `lower` too."""

    def __init__(self, jitted: Jitted[..., PyTree], instance: object) -> None:
        self.__func__, self.__self__ = jitted, instance

    def __call__(self, *args: Argument, **kwargs: Argument) -> PyTree:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> PyTree:
        found = getattr(self.__func__, name)
        return functools.partial(found, self.__self__) if name in ("plan", "trace", "lower", "eval_shape") else found
