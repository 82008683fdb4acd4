"""`remat=True`: recomputing activations, in a program that has been differentiated already.

The forward pass has a *main line*, which leads to the loss. The rest of it only makes residuals for the backward pass.
The main line is cut into segments, and only the values that cross a cut are kept. Where the backward pass reads any
other, it gets a copy of the nodes that make it. What those copies read goes through a barrier together with a
cotangent. XLA then neither merges them with the forward pass, nor runs them before the backward pass has come that far.

The forward pass of a scan stacks only what it carries, and the backward pass gets a copy of its body.
"""

import bisect
import collections
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from jax.extend.source_info_util import NameStack

from accumax._jaxpr.calls import CallPrimitive, Scan
from accumax._jaxpr.liveness import Lifetime
from accumax._split.building import WITH_POLICY
from accumax._split.graph import Graph, Node, Scope, Value
from accumax._split.plan import takes_memory, work
from accumax._split.residuals import brought_into, is_residual
from accumax._split.segments import Operation, plan_segments
from accumax._split.units import Unit
from accumax._util.sharding import is_on_host


def with_remat(graph: Graph) -> Graph:
    """In the gradient of a gradient, the inner one goes first. It is part of the outer one's forward pass."""
    graph = _without_hoisted_stacks(graph)
    depths = {_transforms(x).index("transpose") for x in graph.nodes if "transpose" in _transforms(x)}
    for depth in sorted(depths, reverse=True):
        remat = _Remat(depth, list(graph.outputs))
        graph = graph.with_nodes(remat.in_scope(graph.nodes, graph.top, cuts_segments=True), remat.outputs)
    return graph


def _transforms(node: Node) -> list[str]:
    """Return the derivatives that JAX made a node for, from the outermost."""
    names = [x.name for x in node.name_stack.stack if type(x).__name__ == "Transform"]
    return [x for x in names if x in ("jvp", "transpose")]


def _is_backward(phase: int) -> bool:
    return phase % 2 == 1


class _Remat:
    def __init__(self, depth: int, outputs: list[Value]) -> None:
        self.outputs = outputs  # Of the graph. Some give way to what a barrier makes of them.
        self._depth = depth  # A node is of the backward pass if so many derivatives at most are around a transpose.

    def in_scope(self, nodes: Sequence[Node], scope: Scope, cuts_segments: bool) -> list[Node]:
        """Return the nodes in a scope, with copies for every backward pass in it."""
        units = Unit.all_of(nodes, scope)
        phases = self._phases(units)
        for unit in (x for x in units if x.inner and x.inner.name != "barrier"):
            has_copies = _is_backward(phases[unit]) and _copy_forward_bodies(unit, units)
            # What has been copied into a body is recomputed once already. Only a scan in there is treated again.
            unit.nodes = self.in_scope(unit.nodes, unit.inner or scope, cuts_segments and not has_copies)
        if not cuts_segments:
            return [node for unit in units for node in unit.nodes]

        segment_of: dict[Unit, tuple[int, int]] = {}
        for phase in range(0, max(phases.values(), default=0), 2):
            forward = [x for x in units if phases[x] == phase and not x.is_own_link]
            later = [x for x in units if phases[x] > phase]
            segment_of |= {unit: (phase, number) for unit, number in _segments(forward, later).items()}
        return _with_copies(units, phases, segment_of, self.outputs)

    def _phases(self, units: Sequence[Unit]) -> dict[Unit, int]:
        """Number the passes, of which the even ones are forward. One may depend on another's gradient, as in SAM."""
        phases: dict[Unit, int] = {}
        of_value: dict[Value, int] = {}
        for unit in units:
            phase = max((of_value.get(x, 0) for x in unit.operands), default=0)
            transforms = [] if unit.is_own_link else next(filter(None, map(_transforms, unit.nodes)), [])
            transforms = transforms[: self._depth + 1]
            # What is not differentiated at all, such as the optimizer, stays in the phase of its operands.
            if transforms and ("transpose" in transforms) != _is_backward(phase):
                phase += 1
            phases[unit] = phase
            of_value |= dict.fromkeys(unit.results, phase)
        return phases


def _segments(forward: Sequence[Unit], later: Sequence[Unit]) -> dict[Unit, int]:
    """Return the segment of each unit of a forward pass that is to be recomputed. Mark nothing else."""
    maker = {x: unit for unit in forward for x in unit.results}
    read_later = {x for unit in later for x in unit.operands if x in maker}
    if not (main := _main_line(forward, maker, read_later)):
        return {}
    place = {unit: i for i, unit in enumerate(main)}
    last_read = {x: place[unit] for unit in main for x in unit.operands if x in maker}
    lifetimes = [Lifetime(place[maker[x]], end, x.nbytes * takes_memory(x)) for x, end in last_read.items()]
    alone = {place[x] for x in main if _stays_alone(x)}
    starts = plan_segments([Operation(_activations(x), work(x.nodes)) for x in main], lifetimes, alone)

    def segment_at(position: int) -> int:
        return bisect.bisect_right(starts, position) - 1

    segments: dict[Unit, int] = {}
    position = 0
    for unit in forward:  # A residual is made right after the operation that it is for.
        position = place.get(unit, position)
        is_last = segment_at(position) == len(starts) - 1
        if not (is_last or _stays_alone(unit)):
            segments[unit] = segment_at(position)
    for unit in main:
        crossing = [x for x in unit.results if segment_at(last_read.get(x, 0)) > segment_at(place[unit])]
        unit.kept.update(crossing)
    return segments


def _main_line(forward: Sequence[Unit], maker: Mapping[Value, Unit], read_later: Collection[Value]) -> list[Unit]:
    """Return the units that lead to the loss.

    Under `jax.grad` the loss is no output, and is not even computed. But no residual takes a product or a loop, so all
    that leads to one of those is on the main line, as is what leads to the last value that the backward pass reads.
    """
    last = [unit for unit in forward if any(x in read_later for x in unit.results)][-1:]
    main = {*last, *(x for x in forward if _stays_alone(x) or work(x.nodes))} if last else set[Unit]()
    for unit in reversed(forward):
        if unit in main:
            main.update(maker[x] for x in unit.operands if x in maker)
    return [x for x in forward if x in main]


def _activations(unit: Unit) -> float:
    """XLA stores the result of a product, a gather or a loop. It fuses most others into their readers."""

    def share(node: Node) -> float:
        return 1 if node.role == "product" or node.name == "gather" or not node.is_in_table else 0.25

    return sum(x.nbytes * share(x.node) for x in unit.results if x.node and takes_memory(x))


def _cannot_repeat(unit: Unit) -> bool:
    return any(x.has_effect or x.name == "new_ref" for x in unit.nodes)


def _stays_alone(unit: Unit) -> bool:
    """A scan and a split call recompute by themselves, so inside a segment they would be recomputed twice."""
    eqn = unit.nodes[0].eqn
    is_split_call = eqn is not None and isinstance(eqn.primitive, CallPrimitive)
    return _cannot_repeat(unit) or is_split_call or (unit.inner is not None and unit.inner.name == "scan")


def _is_users_choice(value: Value, scope_name: str) -> bool:
    """Recognise what the user has offloaded to the host, or what is read inside a checkpoint of this name."""
    return is_on_host(value.type) or any(x.name == scope_name for node in value.readers for x in node.name_stack.stack)


class _Copies:
    """Copies of the units that make some dropped values. What they read beside each other comes from `bring`."""

    def __init__(self, scope: Scope, dropped: Mapping[Value, Unit], bring: Callable[[Value], Value]) -> None:
        self._scope, self._dropped, self._bring = scope, dropped, bring
        self._copies: dict[Value, Value] = {}
        self._brought: dict[Value, Value] = {}

    def __getitem__(self, value: Value) -> Value:
        return self._copies[value]

    def nodes_for(self, values: Collection[Value]) -> list[Node]:
        """Return the nodes that make copies of these values, less those that have been returned before."""
        needed, pending = set[Unit](), list(values)
        while pending:
            value = pending.pop()
            if value in self._dropped and value not in self._copies and (unit := self._dropped[value]) not in needed:
                needed.add(unit)
                pending += unit.operands
        in_order = sorted(needed, key=lambda x: x.number)
        nodes = [node for unit in in_order for node in unit.copy(self._scope, self._copies, self._outer)]
        for node in nodes:
            node.name_stack = node.name_stack.extend("rematted_computation")  # As JAX names its own, for `fit_size`.
        return nodes

    def _outer(self, value: Value) -> Value:
        if value not in self._brought:
            self._brought[value] = value if value.constant is not None else self._bring(value)
        return self._brought[value]


class _Barrier:
    """One barrier, which gains a link for each value that is put behind it."""

    def __init__(self, scope: Scope) -> None:
        self._outside, self._inside = scope, Scope("barrier", parent=scope)
        self.nodes: list[Node] = []

    def behind(self, value: Value) -> Value:
        result = Value(value.type, self._outside)
        self.nodes.append(Node("enter", None, [value], [result], self._inside, None, NameStack()))
        return result


def _with_copies(
    units: Sequence[Unit],
    phases: Mapping[Unit, int],
    segment_of: Mapping[Unit, tuple[int, int]],
    outputs: list[Value],
) -> list[Node]:
    """Return the nodes of a scope, in which the later phases read copies of the values that are dropped."""
    droppable = {x: unit for unit in segment_of for x in unit.results if x not in unit.kept and not x.outputs}
    dropped = {x: unit for x, unit in droppable.items() if not _is_users_choice(x, "checkpoint")}
    last_read = {x: unit.number for unit in units for x in unit.operands}
    last_read |= {x: len(units) for unit in units for x in unit.results if x.outputs or _leaves_scope(x)}
    copies: dict[tuple[tuple[int, int], int], _Copies] = {}  # For each segment, and each phase that reads from it.
    found: list[list[Node]] = []
    recent: list[Value] = []  # What the backward pass has made since the last barrier.
    held: dict[Value, Value] = {}
    for unit in units:
        wanted: dict[tuple[int, int], list[Value]] = collections.defaultdict(list)
        for value in unit.operands:
            if value in dropped and phases[dropped[value]] < phases[unit] and not unit.is_own_link:
                wanted[segment_of[dropped[value]]].append(value)
        for segment, values in wanted.items():
            if (key := (segment, phases[unit])) not in copies:
                barrier = _Barrier(unit.scope)
                own = {x: maker for x, maker in dropped.items() if phases[maker] == segment[0]}
                copies[key] = _Copies(unit.scope, own, barrier.behind)
                found.append(barrier.nodes)
                # The gradients of the weights go through it too. XLA would put them off, and keep what they read.
                alive = [x for x in recent if last_read.get(x, -1) >= unit.number]
                held |= {x: barrier.behind(held.get(x, x)) for x in alive}
                recent = [x for x in alive if last_read[x] == unit.number]
            found.append(copies[key].nodes_for(values))
            unit.read_instead({x: copies[key][x] for x in values})
        found.append(unit.nodes)
        unit.read_instead(held)
        if _is_backward(phases[unit]):
            recent += filter(takes_memory, unit.results)
    # XLA drops an operand from a barrier unless the result is read, so the end of the scope reads those too.
    outputs[:] = [held.get(x, x) for x in outputs]
    for link in (x for x in units if x.nodes[0].name == "carry" and x.is_own_link):
        link.nodes[0].operands[1:] = [held.get(x, x) for x in link.nodes[0].operands[1:]]
    return list(itertools.chain.from_iterable(found))


def _leaves_scope(value: Value) -> bool:
    return any(x.name in ("carry", "leave") and x.scope is value.scope for x in value.readers)


def _without_hoisted_stacks(graph: Graph) -> Graph:
    """Let an inner scan compute again what JAX has hoisted out of the scan around it, such as each block of a mask.

    JAX makes a scan of its own for that, whose stack of all the blocks would stay in memory for both passes.
    """
    earlier = [x for x in Unit.all_of(graph.nodes, graph.top) if x.inner and x.inner.name == "scan"]
    maps = {x.inner: x for x in earlier if not (work(x.nodes) or _cannot_repeat(x) or _has_carry(x))}
    nodes: list[Node] = []
    for node in graph.nodes:
        leave = node.operands[0].node if node.name == "enter" and node.scope.name == "scan" else None
        if leave and leave.scope in maps and len(node.scope.path) > 1 and leave.operands[0].scope is leave.scope:
            nodes += _computed_in_place(node, leave, maps[leave.scope])
        else:
            nodes.append(node)
    return graph.with_nodes(nodes) if maps else graph


def _has_carry(unit: Unit) -> bool:
    return any(x.name == "carry" and x.scope is unit.inner for x in unit.nodes)


def _computed_in_place(enter: Node, leave: Node, earlier: Unit) -> list[Node]:
    """Return nodes that give what a link brings into its scan, from the body of the scan that has stacked it."""
    links: list[Node] = []

    def bring(value: Value) -> Value:
        if not (value.node and value.scope is leave.scope):
            return value
        links.append(enter.copy(value.node.operands, results=[Value(value.type, enter.scope)]))
        return links[-1].results[0]

    body = [x for x in Unit.all_of(earlier.nodes, leave.scope) if not x.is_own_link]
    dropped = {x: unit for unit in body for x in unit.results}
    if (stacked := leave.operands[0]) not in dropped:
        return [enter]
    copies = _Copies(enter.scope, dropped, bring)
    nodes = copies.nodes_for([stacked])
    for reader in enter.results[0].readers:
        reader.operands = [copies[stacked] if x is enter.results[0] else x for x in reader.operands]
    return [*links, enter, *nodes]


def _copy_forward_bodies(backward: Unit, units: Sequence[Unit]) -> bool:
    """Let the scan of a backward pass recompute what an earlier scan has stacked for it. Return whether it has any."""
    later = backward.inner
    if not (later and later.name == "scan"):
        return False
    stacked: dict[Scope, dict[Value, Value]] = collections.defaultdict(dict)  # From a value here to the one there.
    for link in (x for x in backward.nodes if x.name == "enter" and x.scope is later):
        if (leave := link.operands[0].node) and is_residual(leave):
            stacked[leave.scope][link.results[0]] = leave.operands[0]
    forwards = [x for x in units if x.inner in stacked]
    return any([_copy_body(x, backward, stacked[x.inner]) for x in forwards if x.inner])  # noqa: C419


def _copy_body(forward: Unit, backward: Unit, stacked: Mapping[Value, Value]) -> bool:
    earlier, later = forward.inner, backward.inner
    assert earlier
    assert later
    # What a policy has saved stays. The mere inputs of a checkpoint around a part of the body are recomputed.
    saved = {there for here, there in stacked.items() if _is_users_choice(here, WITH_POLICY)}
    body = [x for x in Unit.all_of(forward.nodes, earlier) if not (x.is_own_link or _cannot_repeat(x))]
    dropped = {x: unit for unit in body for x in unit.results if x not in saved}
    wanted = {here: there for here, there in stacked.items() if there in dropped}

    links: list[Node] = []
    # A loop already keeps XLA from merging the copies with the forward pass, unless it is unrolled.
    scan = Scan.of(later.eqn)
    barrier = _Barrier(later) if scan and (scan.options["unroll"] != 1 or later.length <= 1) else None

    def bring(value: Value) -> Value:
        value = brought_into(later, value, links)
        return barrier.behind(value) if barrier else value

    copies = _Copies(later, dropped, bring)
    nodes = copies.nodes_for(wanted.values())
    new = {here: copies[there] for here, there in wanted.items()}
    if barrier and wanted:
        carried = [x.results[0] for x in backward.nodes if x.name == "carry" and x.scope is later]
        new |= {x: barrier.behind(x) for x in carried if not (len(x.readers) == 1 and x.readers[0].role == "addition")}
    backward.read_instead(new)
    forward.nodes += [x for x in links if x.scope is earlier]
    entering = [x for x in links if x.scope is later]
    backward.nodes = [*entering, *(barrier.nodes if barrier else ()), *nodes, *backward.nodes]
    return bool(wanted)
