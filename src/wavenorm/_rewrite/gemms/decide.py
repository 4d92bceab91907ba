"""The pass: grow each GEMM's fusion, ask the policy, and write the kernel's op in its place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from wavenorm._core.layout import known
from wavenorm._gemm.blas_epilogue import BLAS_EPILOGUE, linear_activation
from wavenorm._gemm.op import fused_gemm
from wavenorm._gemm.problem import to_text
from wavenorm._gemm.tiles import Tiling
from wavenorm._rewrite.gemms import profit
from wavenorm._rewrite.gemms.expressions import Leaf
from wavenorm._rewrite.gemms.fusion import Fusion, Norms, fuse
from wavenorm._rewrite.gemms.match import GEMM_CALLS, REFUSAL, match_gemm
from wavenorm._rewrite.graph.aliasing import analysis
from wavenorm._rewrite.graph.calls import is_tensor, parse, shape, value, written_name
from wavenorm._rewrite.graph.decision import Decision, DeclinedError, where
from wavenorm._rewrite.graph.edits import erase_unused, write_argument
from wavenorm._rewrite.norms.profit import BackendPolicy
from wavenorm._runtime.torch_private import is_erased, transformed

_TANGENTS = "the fused kernel has no rule for forward-mode autograd or torch.func"


def rewrite(graph: Graph, policy: BackendPolicy) -> Iterator[tuple[Node, Decision]]:
    """Rewrite a graph's GEMMs in place. Yield each one's node, and what became of it."""
    norms, stored = Norms(graph), set[Leaf]()
    tangents = transformed() or analysis(graph).has_tangents
    for node in list(graph.nodes):
        if REFUSAL in node.meta and not is_erased(node):
            yield node, Decision(where(node), written_name(node), False, node.meta[REFUSAL])
        elif not is_erased(node) and parse(node).name in GEMM_CALLS:
            declined = Decision(where(node), parse(node).name, False, _TANGENTS)
            yield node, declined if tangents else _decide(node, norms, stored, policy)


def _decide(node: Node, norms: Norms, stored: set[Leaf], policy: BackendPolicy) -> Decision:
    what, note = parse(node).name, ""
    try:
        call, chosen = match_gemm(node), None
        if call.left in norms.roots:
            try:
                fusion = fuse(call, norms, stored, not policy.always, takes_norm=True)
                chosen = profit.approve(fusion, policy)
            except DeclinedError as error:
                note = f"; the norm before it is left out, since {error}"
        if chosen is None:
            fusion = fuse(call, norms, stored, not policy.always, takes_norm=False)
            what = fusion.what
            chosen = profit.approve(fusion, policy)
    except DeclinedError as reason:
        return Decision(where(node), what, False, f"{reason}{note * (str(reason) not in note)}")
    why, tiling = chosen
    decision = Decision(where(node), fusion.what, True, why + note)
    _replace(fusion, tiling)
    return decision


def _replace(fusion: Fusion, tiling: Tiling | None) -> None:
    result, graph = fusion.result, fusion.result.graph

    def as_node(argument: Any) -> Any:
        return _size_node(fusion, argument) if isinstance(argument, torch.SymInt) else argument

    with analysis(graph).inserting_before(result):
        views = [each._replace(methods=map_aggregate(each.methods, as_node)) for each in fusion.tensors]
        tensors = [write_argument(graph, each) for each in views]
        sizes = list(map(as_node, shape(result)))
        if tiling == BLAS_EPILOGUE:
            call = graph.call_function(
                linear_activation, (tensors, sizes, fusion.gemm.epilogue.formula.steps[-1].op)
            )
        else:
            call = graph.call_function(fused_gemm, (tensors, to_text(fusion.gemm), sizes, list(tiling or ())))
    call.meta["example_value"] = value(result)
    result.replace_all_uses_with(call)
    erase_unused(fusion.nodes)


def _size_node(fusion: Fusion, size: torch.SymInt) -> Node:
    """Return a node for a symbolic size, from a stored tensor if one has it, and else from a step."""
    for node in filter(is_tensor, (*(each.node for each in fusion.tensors), *sorted(fusion.nodes))):
        for axis, each in enumerate(value(node).shape):
            if isinstance(each, torch.SymInt) and known(each == size):
                return node.graph.call_method("size", (node, axis))
    raise AssertionError("every size of a GEMM is one of its operands'")
