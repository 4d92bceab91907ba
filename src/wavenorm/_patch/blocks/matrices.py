"""Keeps a batch of rows as one matrix around a graph's linear layers.

Each such layer would flatten its input and unflatten its result. Those views launch nothing, but cost the
host as much in both passes as small kernels do.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from wavenorm._dispatch.autograd import overwrite_gradient
from wavenorm._rewrite.graph.aliasing import analysis, storages
from wavenorm._rewrite.graph.calls import activation, is_plain_linear, is_reshape, parse, value
from wavenorm._rownorm.unnormed import glu


def keep_matrices(graph: Graph) -> None:
    """Flatten a tensor once for all its layers, and unflatten a result only for what needs its axes."""
    # For each node that gives a matrix by now, the node of the shape that its rows came from.
    shapes: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if node in shapes or not _is_private(node):
            continue
        is_layer = _is_layer(node)
        inputs = [parse(node).input] if is_layer else node.all_input_nodes
        if (is_layer or _is_rowwise(node)) and all(each in shapes for each in inputs):
            shapes[node] = shapes[inputs[0]]
        elif is_layer and (layers := _flattened_together(node)):
            shapes |= dict.fromkeys(layers, _flatten(inputs[0], layers))
    for node, shape in shapes.items():
        _unflatten_for_others(node, shape, shapes)


def _is_private(node: Node) -> bool:
    """Return whether nothing could tell that a value has become a view: no other code, and no write."""
    aliases, memory = analysis(node.graph), storages(node)
    seen = any(memory & each for each in (aliases.returned, aliases.observed, aliases.restrided))
    return not (seen or aliases.writes_after(node, memory))


def _is_layer(node: Node) -> bool:
    if not is_plain_linear(node) or storages(*node.all_input_nodes) & analysis(node.graph).restrided:
        return False
    return value(parse(node).input).dim() > 2


def _is_rowwise(node: Node) -> bool:
    is_contiguous = node.target == "contiguous" and len(node.args) == 1 and not node.kwargs
    return node.target is glu or is_contiguous or (activation(node) is not None and not parse(node).in_place)


def _ignores_shape(user: Node, node: Node) -> bool:
    """Return whether a call does the same for any shape of a contiguous tensor."""
    call = parse(user)
    has_dtype = any(isinstance(each, torch.dtype) for each in (*user.args, *user.kwargs.values()))
    return user.target is overwrite_gradient or (
        call.name in ("view", "reshape") and call.input is node and not has_dtype and is_reshape(user)
    )


def _flattened_together(first: Node) -> list[Node]:
    """Return the layers that can share a flat view of a layer's input, if that saves any view."""
    input = parse(first).input
    layers = [
        each
        for each in sorted(input.users)
        if each >= first and _is_layer(each) and parse(each).input is input and _is_private(each)
    ]
    # Flattening may copy, and a copy would not follow later writes.
    if analysis(first.graph).first_conflict(layers, storages(input), set()):
        layers = [first]
    goes_on = all(_is_rowwise(each) or _ignores_shape(each, first) for each in first.users)
    return layers if len(layers) > 1 or goes_on else []


def _flatten(input: Node, layers: list[Node]) -> Node:
    """Give layers their input as a matrix. Return the node of its former shape."""
    with input.graph.inserting_before(layers[0]):
        shape = input.graph.call_method("size", (input,))
        matrix = input.graph.call_method("flatten", (input, 0, -2))
    # `parse` wants one. Like those of the layers, it keeps the shape from before.
    matrix.meta["example_value"] = value(input)
    for each in layers:
        each.replace_input_with(input, matrix)
    return shape


def _unflatten_for_others(node: Node, shape: Node, shapes: dict[Node, Node]) -> None:
    others = [each for each in node.users if each not in shapes and not _ignores_shape(each, node)]
    if others:
        with node.graph.inserting_after(node):
            whole = node.graph.call_function(_unflatten, (node, shape))
        for each in others:
            each.replace_input_with(node, whole)


def _unflatten(matrix: Tensor, shape: torch.Size) -> Tensor:
    return matrix.view(*shape[:-1], matrix.size(1))
