"""The plan: which passes over the microbatches a program takes, and what runs whole between them.

A plan is a list of *stages*, which alternate. An even one runs nodes whole. An odd one is a *pass*: a loop over the
microbatches, which completes some sums, gathers some values, and recomputes whatever those need.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from accumax._jaxpr.liveness import Lifetime, live_bytes
from accumax._split.graph import Graph, Node, Value
from accumax._split.ways import Kind, Way


class Task(NamedTuple):
    node: Node
    is_split: bool  # It runs on a microbatch, and not whole.


@dataclasses.dataclass
class Stage:
    tasks: set[Task] = dataclasses.field(default_factory=set)
    reads: dict[Value, None] = dataclasses.field(default_factory=dict)  # Whole, from earlier stages.
    stores: dict[Value, Kind] = dataclasses.field(default_factory=dict)  # With the kind that it computes them in.
    # Of a pass: what it reads for tasks that run whole for every microbatch, as the cast of a weight does.
    recomputed_from: set[Value] = dataclasses.field(default_factory=set)

    @property
    def in_order(self) -> list[Task]:
        return sorted(self.tasks, key=lambda x: (x.node.number, x.is_split))


class Plan(NamedTuple):
    graph: Graph
    ways: Mapping[Node, Way]
    stages: Sequence[Stage]

    def whole_values(self) -> set[Value]:
        """Return the values that are whole at some time. A broadcast never needs to be."""
        nodes = (task.node for stage in self.stages for task in stage.tasks if not task.is_split)
        made = {x for node in nodes if node.name != "broadcast_in_dim" for x in node.results}
        return made.union(*(stage.stores for stage in self.stages))

    @property
    def passes(self) -> int:
        return len(self.stages) // 2

    @property
    def multiplications(self) -> int:
        return work(task.node for stage in self.stages for task in stage.tasks)


def is_pass(stage: int) -> bool:
    return stage % 2 == 1


def work(nodes: Iterable[Node]) -> int:
    """Count the multiplications of some nodes, over the whole batch and on all trips."""
    return sum(x.work * x.scope.trips for x in nodes)


def takes_memory(value: Value) -> bool:
    """XLA stores no broadcast and no iota, and a barrier hands on the array that it gets."""
    node = value.node
    return node is not None and node.name not in ("broadcast_in_dim", "iota") and node.scope.name != "barrier"


def activation_bytes(values: Iterable[Value]) -> int:
    """Return the most bytes of these values that are alive at once."""
    lifetimes = [
        Lifetime(x.node.number, max(x.node.number, x.readers[-1].number), x.nbytes)
        for x in values
        if x.node and x.readers and takes_memory(x)
    ]
    return int(live_bytes(lifetimes).max())
