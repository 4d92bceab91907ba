"""Gives a graph the tensors inside a subclass as inputs, once it reads nothing else of that subclass.

AOTAutograd would flatten the subclass on every call. In torch 2.11 that takes a quarter of a quantized
layer's host time.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from wavenorm._rewrite.graph.aliasing import storages
from wavenorm._rewrite.graph.calls import is_plain, parse, value
from wavenorm._runtime.torch_private import inherit_source, is_wrapper_subclass, with_graph


def unwrap_inputs(module: GraphModule) -> tuple[GraphModule, Callable[[Sequence[Any]], list[Any]]] | None:
    """Return such a copy of one of Dynamo's graphs, and how its arguments follow from the original's."""
    inputs = module.graph.find_nodes(op="placeholder")
    memory = storages(*inputs)
    opened = [_inner_tensors(node, memory) for node in inputs]
    if not any(opened):
        return None
    # Each new input is an old one by its position, or an attribute of that.
    graph, copies, paths = Graph(), dict[Node, Node](), list[tuple[int, str | None]]()
    for index, (node, inner) in enumerate(zip(inputs, opened, strict=True)):
        for name, readers in (inner or {None: [node]}).items():
            new = graph.placeholder(readers[0].name)
            new.meta = dict(readers[0].meta)
            inherit_source(new, node, name)
            copies |= dict.fromkeys((node, *readers), new)
            paths.append((index, name))
    graph.output(graph.graph_copy(module.graph, copies))

    def arguments(given: Sequence[Any]) -> list[Any]:
        return [getattr(given[index], name) if name else given[index] for index, name in paths]

    return with_graph(module, graph), arguments


def _inner_tensors(node: Node, inputs: set[int]) -> dict[str | None, list[Node]]:
    """Return the nodes that get each tensor out of a subclass, if it has no other reader.

    None of those tensors may be in the memory of the `inputs` already.
    """
    found: dict[str | None, list[Node]] = {}
    for user in node.users if is_wrapper_subclass(value(node)) else ():
        call, inner = parse(user), value(user)
        if call.name != "getattr" or call.get("name") not in value(node).__tensor_flatten__()[0]:
            return {}
        if not is_plain(inner) or inner.requires_grad or storages(user) & inputs:
            return {}
        found.setdefault(call.get("name"), []).append(user)
    return found
