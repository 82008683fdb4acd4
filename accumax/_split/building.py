"""Building the graph of a program. Calls and custom rules are inlined, and loops and branches become scopes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from accumax._jaxpr.calls import (
    CUSTOM_DERIVATIVES,
    Call,
    CallPrimitive,
    Scan,
    bodies,
    has_effect,
    is_librarys,
    name_of,
    refs_of,
    within,
)
from accumax._jaxpr.definitions import definition_of
from accumax._jaxpr.interpreter import Atom, Program, type_of
from accumax._jaxpr.primitives import PRIMITIVES
from accumax._split.graph import Construct, Graph, Node, Scope, Value

WITH_POLICY = "with_policy"  # A named scope around the backward pass of a checkpoint that may have saved residuals.


def graph_of(program: Program, closed: Collection[JaxprEqn] = (), *, opens_splits: bool = True) -> Graph:
    """Return the live part of a program. The equations in `closed` stay single nodes, whatever they hold."""
    builder = _Builder(closed, opens_splits)
    inputs = [Value(type_of(x), builder.top) for x in program.inputs]
    outputs = builder.inline(program, inputs, _Place(builder.top))
    return Graph(builder.top, inputs, builder.nodes, outputs)


class _Place(NamedTuple):
    """Where an equation stands, which its node keeps."""

    scope: Scope
    origin: JaxprEqn | None = None
    name_stack: source_info_util.NameStack = source_info_util.NameStack()
    has_own_derivative: bool = False


class _Builder:
    def __init__(self, closed: Collection[JaxprEqn], opens_splits: bool) -> None:
        self._closed, self._opens_splits = closed, opens_splits
        self.top = Scope()
        self.nodes: list[Node] = []

    def inline(self, program: Program, operands: Sequence[Value], at: _Place) -> list[Value]:
        values = {var: Value(type_of(var), self.top, x) for var, x in program.constants.items()}
        values |= dict(zip(program.inputs, operands, strict=True))

        def read(atom: Atom) -> Value:
            return Value(atom.aval, self.top, atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in program.eqns:
            here = at._replace(name_stack=at.name_stack + eqn.source_info.name_stack)
            values.update(zip(eqn.outvars, self._equation(eqn, [read(x) for x in eqn.invars], here), strict=True))
        return [read(x) for x in program.outputs]

    def _equation(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        name, call = name_of(eqn), Call.of(eqn)
        if name == "optimization_barrier":
            return self._barrier(eqn, operands, [True] * len(operands), at)
        if _is_rejection_sampler(eqn):
            return self._primitive(eqn, operands, at, "random_poisson")
        if isinstance(eqn.primitive, CallPrimitive):
            if self._opens_splits and call is None:
                return self.inline(eqn.primitive.as_plain_call(eqn), operands, at)
            opens = self._opens_splits and eqn not in self._closed and _can_open(eqn)
            return self._region(eqn, "split", operands, at) if opens else self._primitive(eqn, operands, at)
        if body := definition_of(eqn):
            if call and call.settings.get("differentiated"):  # JAX names it so only when it lowers.
                scopes = at.name_stack.extend("checkpoint")
                at = at._replace(name_stack=scopes.extend(WITH_POLICY) if eqn.params.get("policy") else scopes)
                operands = self._barrier(eqn, operands, call.held(len(operands)), at)
            origin = at.origin or (eqn if is_librarys(eqn) or not bodies(eqn) else None)
            has_own_derivative = at.has_own_derivative or name in CUSTOM_DERIVATIVES
            return self.inline(body, operands, at._replace(origin=origin, has_own_derivative=has_own_derivative))
        if name not in PRIMITIVES and eqn not in self._closed and bodies(eqn) and _can_open(eqn):
            if (scan := Scan.of(eqn)) and scan.options["length"]:
                return self._scan(eqn, scan, operands, at)
            if name == "while":
                return self._while(eqn, operands, at)
            if name == "cond":
                return self._cond(eqn, operands, at)
            if name == "shard_map":
                return self._region(eqn, "shard_map", operands, at)
        return self._primitive(eqn, operands, at)

    def _primitive(self, eqn: JaxprEqn, operands: list[Value], at: _Place, name: str = "") -> list[Value]:
        results = [Value(type_of(x), at.scope) for x in eqn.outvars]
        return self._add(name or name_of(eqn), eqn, operands, results, at).results

    def _add(
        self, name: str, eqn: JaxprEqn, operands: list[Value], results: list[Value], at: _Place, position: int = 0
    ) -> Node:
        node = Node(name, eqn, operands, results, at.scope, at.origin or eqn, at.name_stack, position)
        node.has_own_derivative = at.has_own_derivative
        self.nodes.append(node)
        return node

    def _open(self, name: Construct, eqn: JaxprEqn, at: _Place, index: Value | None = None) -> _Place:
        return at._replace(scope=Scope(name, eqn, at.scope, index))

    def _enter(self, position: int, operand: Value, var: Var, inside: _Place) -> Value:
        result = Value(type_of(var), inside.scope)
        return self._add("enter", inside.scope.eqn, [operand], [result], inside, position).results[0]

    def _leave(self, position: int, operands: Sequence[Value], inside: _Place) -> Value:
        scope = inside.scope
        result = Value(type_of(scope.eqn.outvars[position]), scope.parent or scope)
        return self._add("leave", scope.eqn, list(operands), [result], inside, position).results[0]

    def _carry(self, position: int, start: Value, var: Var, inside: _Place) -> Node:
        scope = inside.scope
        results = [Value(type_of(var), scope), Value(type_of(scope.eqn.outvars[position]), scope.parent or scope)]
        return self._add("carry", scope.eqn, [start], results, inside, position)

    def _barrier(self, eqn: JaxprEqn, operands: list[Value], held: Sequence[bool], at: _Place) -> list[Value]:
        """Each operand gets a link of its own, so that a pass holds back only those that it needs."""
        inside = self._open("barrier", eqn, at)
        return [
            self._add("enter", eqn, [x], [Value(x.type, at.scope)], inside).results[0] if is_held else x
            for x, is_held in zip(operands, held, strict=True)
        ]

    def _scan(self, eqn: JaxprEqn, scan: Scan, operands: list[Value], at: _Place) -> list[Value]:
        inside, variables = self._open("scan", eqn, at), scan.body.inputs
        carries = [self._carry(n, operands[i], variables[i], inside) for n, i in enumerate(scan.carried)]
        changing = {i: x.results[0] for i, x in zip(scan.carried, carries, strict=True)}
        changing |= {i: self._enter(i, operands[i], variables[i], inside) for i in scan.scanned}
        outputs = self.inline(scan.body, [changing.get(i, x) for i, x in enumerate(operands)], inside)
        for carry, following in zip(carries, outputs, strict=False):
            carry.operands.append(following)
        stacked = [self._leave(i, [outputs[i]], inside) for i in range(len(carries), len(outputs))]
        return [*(x.results[1] for x in carries), *stacked]

    def _while(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        """Its operands are the constants of the test, those of the body, and the start of the carry."""
        inside = self._open("while", eqn, at)
        test, body = Program.of(eqn.params["cond_jaxpr"]), Program.of(eqn.params["body_jaxpr"])
        first, start = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
        variables = body.inputs[start - first :]
        carries = [self._carry(n, x, variables[n], inside) for n, x in enumerate(operands[start:])]
        current = [x.results[0] for x in carries]
        goes_on = self.inline(test, [*operands[:first], *current], inside)
        outputs = self.inline(body, [*operands[first:start], *current], inside)
        for carry, following in zip(carries, outputs, strict=True):
            carry.operands += [following, *goes_on]
        return [x.results[1] for x in carries]

    def _cond(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        inside = self._open("cond", eqn, at, operands[0])
        branches = [self._open("branch", eqn, inside) for _ in bodies(eqn)]
        inside.scope.branches += [x.scope for x in branches]
        outputs = [self.inline(body, operands[1:], x) for body, x in zip(bodies(eqn), branches, strict=True)]
        return [self._leave(i, each, inside) for i, each in enumerate(zip(*outputs, strict=True))]

    def _region(self, eqn: JaxprEqn, name: Construct, operands: list[Value], at: _Place) -> list[Value]:
        inside, (body,) = self._open(name, eqn, at), bodies(eqn)
        entered = [self._enter(i, x, body.inputs[i], inside) for i, x in enumerate(operands)]
        return [self._leave(i, [x], inside) for i, x in enumerate(self.inline(body, entered, inside))]


def _can_open(eqn: JaxprEqn) -> bool:
    """A body is run in pieces. An effect can be one of them, unless it returns something or the trips are unknown."""
    if not has_effect(eqn) and not any(name_of(x) == "new_ref" for x in within(eqn)):
        return True
    for inner in (x for x in within(eqn) if has_effect(x) or refs_of(x)):
        returns_something = bool(inner.outvars) and not bodies(inner)
        if returns_something or refs_of(inner) or name_of(inner) == "while":
            return False
    return True


def _is_rejection_sampler(eqn: JaxprEqn) -> bool:
    """Recognise `jax.random.poisson` for a single key, where it is a loop that runs until every element is drawn."""
    is_poisson = is_librarys(eqn) and eqn.params["name"] == "_poisson" and not type_of(eqn.invars[0]).shape
    return is_poisson and any(name_of(x) == "while" for x in within(eqn))
