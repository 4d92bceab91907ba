"""Joins the linear layers that read one tensor, so that their GEMMs sum its gradient."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from wavenorm._gemm.siblings import linears
from wavenorm._rewrite.graph.aliasing import analysis, storages
from wavenorm._rewrite.graph.calls import is_plain_linear, parse, value, written_name
from wavenorm._rewrite.norms.profit import readers
from wavenorm._rownorm import functional as rows
from wavenorm._runtime.torch_private import TRANSFORMS, transformed


def join_siblings(graph: Graph) -> None:
    """Join those that read a fused row norm's result, whose gradients Inductor would add in another kernel.

    Backward keeps each layer's gradient until it has all. So only layers that follow one another are joined.
    """
    if (
        transformed()
        or analysis(graph).has_tangents
        or any(written_name(each) in TRANSFORMS for each in graph.nodes)
    ):
        return
    found = [node for node in graph.nodes if parse(node).name == "linear"]
    for input, run in [
        (key, [*run]) for key, run in itertools.groupby(found, lambda node: parse(node).input)
    ]:
        if len(run) > 1 and _is_norms_result(input) and {*readers(input)} == {*run} and _can_join(run):
            _join(run)


def _is_norms_result(node: Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "__module__", None) == rows.__name__


def _operands(layers: Sequence[Node]) -> list[Node | None]:
    calls = [*map(parse, layers)]
    return [calls[0].input, *(call.get(name) for call in calls for name in ("weight", "bias"))]


def _can_join(layers: Sequence[Node]) -> bool:
    input, given = parse(layers[0]).input, [*filter(None, _operands(layers))]
    if not all(map(is_plain_linear, layers)) or max(given) > layers[0]:
        return False
    trains = all(value(each).requires_grad for each in (input, *layers))
    conflict = analysis(layers[0].graph).first_conflict(layers, storages(*given), set())
    return value(input).dim() > 1 and trains and conflict is None


def _join(layers: Sequence[Node]) -> None:
    graph, dtype = layers[0].graph, value(layers[0]).dtype

    def cast(node: Node | None) -> Node | None:
        """Do what autocast would."""
        return node if node is None or value(node).dtype == dtype else graph.call_method("to", (node, dtype))

    with analysis(graph).inserting_before(layers[0], writes=False):
        call = graph.call_function(linears, tuple(map(cast, _operands(layers))))
        results = [graph.call_function(operator.getitem, (call, index)) for index in range(len(layers))]
    for layer, result in zip(layers, results, strict=True):
        result.meta["example_value"] = value(layer)
        layer.replace_all_uses_with(result)
        graph.erase_node(layer)
