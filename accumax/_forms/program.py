"""A traced function of a batch, and the forms of its results."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._forms.algebra import Flaw, Form
from accumax._forms.growth import Growth
from accumax._forms.masks import Masks
from accumax._forms.means import Mean, as_mean
from accumax._forms.reading import Reading, Roles
from accumax._jaxpr.interpreter import Program, shape_of
from accumax._split.emitter import evaluated
from accumax._split.graph import Graph, Node, Value, downstream, upstream
from accumax._split.kinds import Kinds, labelled
from accumax._split.slicing import Cut
from accumax._util.leading_axis import explicit_row_devices
from accumax._util.sharding import Axes
from accumax._util.trees import PyTree


class Signature(NamedTuple):
    """What the inputs of a program are: the leaves of the batch, then the trained parameters, then keys and state."""

    examples: int
    trained: int
    states: int  # How many of its last outputs are the new state.
    axes: Axes  # Each device along these has examples of its own.
    is_data: Callable[[PyTree], bool]  # Tells a constant that may differ from call to call, such as a further argument.


class BatchProgram:
    """A program whose batch has two or more examples, along the leading axis. Its first output is the loss."""

    def __init__(self, program: Program, signature: Signature, doubled: Callable[[], Program | None]) -> None:
        """`doubled` traces the same function for twice as many examples, if it takes them."""
        batch = [shape_of(x) for x in program.inputs[: signature.examples]]
        self._signature, self._doubled, self._size = signature, doubled, batch[0].shape[0]
        self._cut = Cut(0, max(map(explicit_row_devices, batch)))
        self.graph, self._kinds = labelled(program, dict.fromkeys(range(len(batch)), self._cut), ties=False)
        constants = (x for node in self.graph.nodes for x in node.operands if x.constant is not None and x.shape)
        per_example = [x for x in dict.fromkeys(constants) if x in self._kinds.cuts]
        self._data_constants = [x for x in per_example if signature.is_data(x.constant)]

    def per_example_constants(self) -> list[PyTree]:
        """Return the arrays outside the batch that have a row for each example, as labels passed after it do."""
        return [x.constant for x in self._data_constants if self._kinds.cuts.get(x) == self._cut]

    @functools.cached_property
    def _growth(self) -> Growth:
        program, cuts = self._doubled(), dict.fromkeys(range(self._signature.examples), self._cut)
        return Growth(self.graph, program and labelled(program, cuts, ties=False)[0])

    @functools.cached_property
    def _all_kinds(self) -> Kinds:
        """The batch's cut does not reach every array that grows with it, such as `jnp.ones(len(x))`."""
        seeds = dict.fromkeys(self.graph.inputs[: self._signature.examples], self._cut)
        grown = [x for node in self.graph.nodes for x in (*node.operands, *node.results) if self._growth.grown_axes(x)]
        kinds = self._kinds
        for value in grown:
            axis = self._growth.grown_axes(value)[0]
            if value not in kinds.cuts and value.shape[axis] % self._size == 0:
                seeds[value] = self._cut._replace(axis=axis, inner=value.shape[axis] // self._size)
                kinds = Kinds(self.graph, seeds)
        return kinds

    def _read(self, statistics: Collection[Value] = ()) -> Reading:
        inputs, (examples, trained, *_) = self.graph.inputs, self._signature
        parameters = set(inputs[examples : examples + trained])
        data = {*inputs, *self._data_constants} - parameters
        roles = Roles(data, parameters, self._size, self._signature.axes, statistics)
        return Reading(self.graph, self._all_kinds, self._growth, roles)

    @functools.cached_property
    def _reading(self) -> Reading:
        return self._read()

    def form(self, output: Value) -> Form:
        return self._reading.of(output)

    def has_examples_first(self, output: Value) -> bool:
        return self._all_kinds.cuts.get(output) == self._cut

    @functools.cached_property
    def statistics(self) -> set[Value]:
        """The totals that go into the new state and also back to the examples, as BatchNorm's mean and variance do."""
        outputs, cuts = self.graph.outputs, self._all_kinds.cuts
        states = outputs[len(outputs) - self._signature.states :]
        to_state = upstream(states, stop=outputs[:1])
        to_examples = upstream([x for x in upstream(outputs[:1]) if x in cuts])
        return {x for x in to_state & to_examples if self._all_kinds.made_as(x) == "sum"}

    @functools.cached_property
    def _with_own_statistics(self) -> Reading:
        """A model that keeps such statistics takes them over each call's examples, and the rest is read as usual."""
        meets = "met" in self.form(self.graph.outputs[0]).sources
        return self._read(self.statistics) if meets and self.statistics else self._reading

    def form_in_a_call(self, output: Value) -> Form:
        return self._with_own_statistics.of(output)

    def mean(self, output: Value) -> Mean | Flaw:
        return as_mean(self.form_in_a_call(output), self._signature.axes)

    @functools.cached_property
    def _masks(self) -> Masks | None:
        loss = self.mean(self.graph.outputs[0])
        return Masks(self.graph, loss.count, self.form_in_a_call) if isinstance(loss, Mean) and loss.count else None

    def has_unmasked_terms(self, mean: Value) -> bool:
        """Return whether the loss divides by a count of its data, and an example may add to `mean` but not to that."""
        return self._masks is not None and not self._masks.cover(mean)

    def repeated_draw(self, devices_only: bool) -> Node | None:
        """Return a draw for each example that every call would repeat, because its key is the same in all."""
        inputs, (examples, trained, *_) = self.graph.inputs, self._signature
        own = [*inputs[:examples], *inputs[examples + trained :]]
        own += [x.results[0] for x in self.graph.nodes if devices_only and x.name == "axis_index"]
        differs = downstream(own)
        draws = (x for x in self.graph.nodes if x.role == "draw" and x.name not in ("random_split", "random_fold_in"))
        return next((x for x in draws if x.results[0] in self._all_kinds.cuts and x.results[0] not in differs), None)


def same_value_in(graph: Graph, value: Value, other: Graph) -> Value | None:
    """Find a value again in the graph of the same function for a single example, if the two are enough alike."""
    node = value.node
    assert node

    def alike(nodes: Sequence[Node]) -> list[Node]:
        return [x for x in nodes if x.name == node.name and x.line == node.line]

    own, others = alike(graph.nodes), alike(other.nodes)
    if len(own) != len(others):
        return None
    return others[own.index(node)].results[node.results.index(value)]


def needs_the_model(value: Value) -> bool:
    """Return whether a value takes a forward pass to compute, as the count of a `nanmean` of losses does."""
    return any(x.node and x.node.role == "product" for x in upstream([value]))


def scalar_of(graph: Graph, value: Value, inputs: Sequence[Array]) -> Array:
    """Compute one number of a program and nothing else. Inside a loop, it must be the same on every trip."""
    stacked = jnp.asarray(evaluated(graph, value, jax.tree.map(lax.stop_gradient, list(inputs))))
    return lax.stop_gradient(stacked.max())
