"""Whether the terms of a mean are 0 wherever its count is.

Those of a masked mean are, so a call with a count of 0 can be dropped. Those of a detector's loss, which is divided by
the number of boxes, are not: an image with no box still has a gradient for its background.
"""

from collections.abc import Callable, Collection

from accumax._forms.algebra import FIXED, Count, Form
from accumax._forms.means import elements_of, recipe_of, summand_of
from accumax._forms.reading import linear_operands
from accumax._split.graph import Graph, Node, Value
from accumax._split.known import elements, is_zero

_KEEP_ZERO = ("abs", "and", "convert_element_type", "square")


class Masks:
    """What a program shows to be 0 wherever a count is."""

    def __init__(self, graph: Graph, count: Count, form_of: Callable[[Value], Form]) -> None:
        self._form_of = form_of
        masks = _equals_of(graph, summand_of(count))
        # A guard may set a mean to 0 by a test of the count. That hides the terms, and so must not pass for a mask.
        counts = {x for x in graph.values if (own := form_of(x).count) and summand_of(own) in masks}
        self._without_terms = _zeros_with(graph, masks, counts) | counts

    def cover(self, mean: Value) -> bool:
        """Return whether no example adds to a mean if its count is 0."""
        seen, pending = {mean}, [mean]
        while pending:
            form = self._form_of(value := pending.pop())
            if value in self._without_terms or form.terms <= {FIXED}:
                continue
            is_quotient = any(x.is_divided for x in form.terms)
            is_added_for_each_example = any(x.source == "fixed" and x.degree for x in form.terms)
            if not (value.node and is_quotient) or is_added_for_each_example:
                return False
            pending += [x for x in value.node.operands if x not in seen]
            seen.update(value.node.operands)
        return True


def _copies_of(graph: Graph, value: Value) -> set[Value]:
    """Return a value, and the others for which the program has repeated its computation."""
    name, recipe = value.node and value.node.name, recipe_of(value)
    alike = (x for x in graph.values if x.node and x.node.name == name and x.shape == value.shape)
    return {value, *(x for x in alike if recipe_of(x) == recipe)}


def _equals_of(graph: Graph, mask: Value) -> set[Value]:
    """Return the values that are 0 just where a mask is."""
    masks = _copies_of(graph, mask)
    if mask.node and mask.node.name == "ne" and is_zero(mask.node.operands[1]):
        masks |= _equals_of(graph, elements_of(mask.node.operands[0]))
    return masks


def _opposites_of(graph: Graph, masks: set[Value]) -> set[Value]:
    """Return the values that are true just where the masks are not, as `labels == -100` is for `labels != -100`."""
    nodes = [x.node for x in masks if x.node]
    opposites = {x for node in nodes if node.name == "not" for x in _copies_of(graph, node.operands[0])}
    compared = [list(map(recipe_of, node.operands)) for node in nodes if node.name == "ne"]
    tests = (node for node in graph.nodes if compared and node.name == "eq")
    return opposites | {node.results[0] for node in tests if list(map(recipe_of, node.operands)) in compared}


def _zeros_with(graph: Graph, masks: set[Value], left_out: set[Value]) -> set[Value]:
    """Return the values that are all 0 if the masks are."""
    ones = _opposites_of(graph, masks)
    # What a loop carries is 0 unless a trip makes it something else. So all values start in the set, and drop out.
    zeros, size = {*masks, *(x for node in graph.nodes for x in node.results)} - left_out, 0
    while len(zeros) != size:
        size = len(zeros)
        for node in graph.nodes:
            if not _gives_zeros(node, zeros, ones):
                zeros -= set(node.results) - masks
    return zeros


def _gives_zeros(node: Node, zeros: Collection[Value], ones: Collection[Value]) -> bool:
    """Return whether the results of a node are 0 because of operands that are all 0, or all true."""
    are_zero = [x in zeros or is_zero(x) for x in node.operands]
    if node.name in _KEEP_ZERO or (node.name == "integer_pow" and node.eqn.params["y"] > 0):
        return any(are_zero)
    if node.name == "ne":
        return all(are_zero)
    if node.name in ("lt", "gt"):  # As in `arange(n) < lengths`.
        less, greater = (0, 1) if node.name == "lt" else (1, 0)
        return are_zero[greater] and (are_zero[less] or bool((elements(node.operands[less]) >= 0).all()))
    if node.name == "select_n" and are_zero[0]:
        return are_zero[1]
    if node.name == "select_n" and elements_of(node.operands[0]) in ones:
        return are_zero[2]
    return any(all(are_zero[operands]) for operands in linear_operands(node))
