"""A loss of NNX objects as a pure loss, and what it wrote to them put back."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from accumax._grad.call import GradCall, GradInfo, Options
from accumax._jaxpr.calls import name_of
from accumax._jaxpr.flow import Facts, Flow, facts_of_leaves
from accumax._jaxpr.interpreter import try_trace
from accumax._jaxpr.primitives import traits_of
from accumax._step.steps import take_step
from accumax._util.trees import Argument, PyTree, describe_all
from accumax._window.inner import Extras

Result = TypeVar("Result")
Address: TypeAlias = PathParts
"""Where a variable is: the number of its object, of which the module is 0, and then its path."""
Variables: TypeAlias = dict[Address, PyTree]


class _State(NamedTuple):
    """The model state of the pure loss."""

    carried: list[PyTree]  # The variables that may change, in the order of `Objects.carried`.
    others: PyTree = None  # An `nnx.State` of those that the loss made, or gave another shape. It starts as None.


class _WritesToParams(Exception):
    """Stops the first trace of a loss, so that it can start again with these parameters in its state."""

    def __init__(self, addresses: Collection[Address]) -> None:
        self.addresses = addresses


def _is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _flat(tree: PyTree) -> Variables:
    return dict(nnx.to_flat_state(tree))


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [jnp.shape(x) for x in jax.tree.leaves(tree)]


@dataclasses.dataclass(frozen=True, eq=False)
class Objects:
    """The module, and the other NNX objects among the arguments, with their variables sorted by their part."""

    nodes: list[PyTree]
    graph: nnx.GraphDef
    variables: Variables
    trained: Collection[Address]
    carried: Sequence[Address]

    @classmethod
    def of(cls, nodes: list[PyTree], wrt: nnx.filterlib.Filter, written: Collection[Address]) -> "Objects":
        graph, state = nnx.split(nodes)
        variables, is_trained = _flat(state), nnx.filterlib.to_predicate(wrt)
        trained = {at for at, x in variables.items() if at[0] == 0 and is_trained(at[1:], x)}
        # Parameters are large, so they are carried from microbatch to microbatch only if the loss writes to them.
        carried = [
            at for at, x in variables.items() if at in written or not (at in trained or isinstance(x, nnx.Param))
        ]
        return cls(nodes, graph, variables, trained, carried)

    @property
    def params(self) -> nnx.State:
        return nnx.from_flat_state({at[1:]: x for at, x in self.variables.items() if at in self.trained})

    def update(self, state: _State) -> None:
        """Move the objects on to the state that the pure loss returned."""
        nnx.update(self.nodes, nnx.from_flat_state(dict(zip(self.carried, state.carried, strict=True))))
        if state.others is not None:
            nnx.update(self.nodes, state.others)


def with_pure_call(
    use: Callable[[GradCall, Objects], Result],
    options: Options,
    wrt: nnx.filterlib.Filter,
    module: nnx.Module,
    batch: PyTree,
    args: Sequence[Argument],
    keywords: Mapping[str, Argument],
) -> Result:
    """Return `use(call, objects)`, where `call` is the same call with a pure loss. Nothing is changed in place."""
    if "state" in keywords:
        raise TypeError("The function of module_grad takes no state=: the state is the module's own. Leave it out.")
    leaves, treedef = jax.tree.flatten(args, _is_object)
    places = [i for i, x in enumerate(leaves) if _is_object(x)]
    plain = treedef.unflatten([None if _is_object(x) else x for x in leaves])

    def loss_of_objects(nodes: list[PyTree], batch: PyTree, plain: PyTree, **key: PyTree) -> PyTree:
        given = dict(enumerate(treedef.flatten_up_to(plain))) | dict(zip(places, nodes[1:], strict=True))
        return options.loss_fn(nodes[0], batch, *treedef.unflatten(given.values()), **key)

    def attempt(written: Collection[Address]) -> Result:
        objects = Objects.of([module, *(leaves[i] for i in places)], wrt, written)
        is_whole = options.calling.sizes(options.microbatch_size)[0] is None
        runs_once = is_whole and not options.axes and options.select is None
        loss = _PureLoss(loss_of_objects, objects, runs_once, looks_for_writes=not written)
        frozen = [objects.variables[at] for at in loss.frozen]
        state = _State([objects.variables[at] for at in objects.carried])
        pure = dataclasses.replace(options, loss_fn=loss)
        return use(GradCall.of(pure, objects.params, batch, (frozen, plain), {**keywords, "state": state}), objects)

    try:
        return attempt(())
    except _WritesToParams as found:
        return attempt(found.addresses)


@dataclasses.dataclass(eq=False)
class _PureLoss:
    """A loss of `(params, batch, frozen, args, state=)`, which works on copies of the objects."""

    fn: Callable[..., PyTree]
    objects: Objects
    runs_once: bool
    looks_for_writes: bool

    @property
    def frozen(self) -> list[Address]:
        changing = {*self.objects.trained, *self.objects.carried}
        return [at for at in self.objects.variables if at not in changing]

    def __call__(
        self, params: PyTree, batch: PyTree, frozen: PyTree, args: PyTree, *, state: _State, **key: PyTree
    ) -> PyTree:
        def run(given: Variables) -> tuple[PyTree, Variables]:
            nodes = nnx.merge(self.objects.graph, nnx.from_flat_state(given), copy=True)
            return self.fn(nodes, batch, args, **key), _flat(nnx.state(nodes))

        # Every microbatch starts from the same trained parameters, whatever the one before it wrote to them.
        carried = self.objects.carried
        given = dict(zip([*carried, *self.frozen], [*state.carried, *frozen], strict=True))
        given |= {(0, *at): x for at, x in _flat(params).items()}
        result, after = run(given)

        others = {at: x for at, x in after.items() if at not in given or _shapes(x) != _shapes(given[at])}
        if self.looks_for_writes:
            self.looks_for_writes, uncarried = False, given.keys() - set(carried) - set(others)
            if written := _written([at for at in uncarried if at in after], given, after, run):
                raise _WritesToParams(written)
        if others and not self.runs_once:
            raise ValueError(
                f"The loss makes or reshapes {describe_all([tuple(map(str, at[1:])) for at in others], 'module')}, as "
                "sow does, and with exact=False, axis_name or select= nothing says how the values of several calls "
                "combine. Return it in the aux, and remove it from the module with nnx.pop."
            )
        kept = nnx.from_flat_state(others) if others else None
        new_state = _State([given[at] if at in others else after.get(at, given[at]) for at in carried], kept)
        return *(result if isinstance(result, tuple) else [result]), new_state


def _written(
    addresses: Sequence[Address],
    given: Variables,
    after: Variables,
    run: Callable[[Variables], tuple[PyTree, Variables]],
) -> list[Address]:
    """Return those of these variables to which `run` gives a new value."""

    def is_same(at: Address) -> bool:
        return all(x is y for x, y in zip(jax.tree.leaves(given[at]), jax.tree.leaves(after[at]), strict=True))

    def new_values(old: list[PyTree]) -> list[list[PyTree]]:
        found = run(given | dict(zip(doubtful, old, strict=True)))[1]
        return [jax.tree.leaves(found[at]) for at in doubtful]

    def transfer(eqn: JaxprEqn, facts: Facts) -> Facts:
        # NNX's own transforms, such as `nnx.scan`, hand every variable back through views, even if it has not changed.
        is_same = traits_of(eqn).role == "view" and name_of(eqn) not in ("convert_element_type", "reshape")
        return facts if is_same else facts | {"computed"}

    doubtful = [at for at in addresses if not is_same(at)]
    if not doubtful or (traced := try_trace(new_values, [given[at] for at in doubtful])) is None:
        return doubtful
    flow = Flow(traced.program, [x for at in doubtful for x in facts_of_leaves(given[at], at)], transfer)
    return [
        at
        for at, facts in zip(doubtful, traced.as_results(flow.outputs), strict=True)
        if set(facts) != {frozenset([at])}
    ]


def check_optimizer(optimizer: object, module: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass nnx.Optimizer(module, tx, wrt=nnx.Param).")
    if lacking := nnx.to_flat_state(nnx.state(module, nnx.All(optimizer.wrt, nnx.Not(wrt)))).paths:
        raise ValueError(
            f"The optimizer updates {describe_all([tuple(map(str, x)) for x in lacking], 'module')}, which module_grad "
            f"does not differentiate with wrt={wrt!r}. Give both the same wrt=."
        )


def step_in_place(
    call: GradCall,
    objects: Objects,
    optimizer: nnx.Optimizer,
    flush: ArrayLike,
    extra: Mapping[str, Argument],
    sizes: set[int],
) -> GradInfo:
    module = objects.nodes[0]

    def operands(grads: PyTree, info: GradInfo) -> tuple[PyTree, PyTree]:
        # As `nnx.Optimizer.update` does, start from what the loss wrote, and take the variables out of their boxes.
        objects.update(info.state)
        return nnx.as_pure(grads), nnx.as_pure(nnx.state(module, optimizer.wrt))

    extras = Extras(nnx.as_pure(dict(extra))).with_defaults(flush=flush)
    params, opt_state, info = take_step(call, optimizer.tx, nnx.as_pure(optimizer.opt_state), extras, sizes, operands)
    nnx.update(module, params)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))
    optimizer.step[...] += 1
    return dataclasses.replace(info, state=None)
