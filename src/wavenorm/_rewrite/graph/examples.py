"""Runs a graph again on its example values, which tells their strides and aliases after a change."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from wavenorm._rewrite.graph.aliasing import tensors_in
from wavenorm._rewrite.graph.calls import callable_of, value, written_name
from wavenorm._runtime.torch_private import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD, on_fake_tensors


def run_again(graph: Graph, call: Callable[[Node, Any, Any], Any] | None = None) -> dict[Node, Any]:
    """Return each node's new value. `call(node, args, kwargs)` computes those that `can_run`."""
    values: dict[Node, Any] = {}
    with contextlib.ExitStack() as stack, torch.set_grad_enabled(torch.is_grad_enabled()):
        stack.enter_context(on_fake_tensors(tensors_in(*graph.nodes)))
        for node in under_their_autocast(graph, stack):
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            if written_name(node) == SET_GRAD or can_run(node):
                values[node] = (call or plain_call)(node, args, kwargs)
            else:
                values[node] = value(node)
    return values


def under_their_autocast(graph: Graph, stack: contextlib.ExitStack) -> Iterator[Node]:
    """Yield the nodes that a graph has now, each under its autocast. Closing `stack` ends any left open."""
    regions = {}
    for node in list(graph.nodes):
        if (name := written_name(node)) == ENTER_AUTOCAST:
            regions[node] = enter_autocast(stack, *map_arg(node.args, value))
        elif name == EXIT_AUTOCAST:
            regions[node.all_input_nodes[0]].close()
        yield node


def plain_call(node: Node, args: Any, kwargs: Any) -> Any:
    """Do what a node does."""
    return callable_of(node)(*args, **kwargs)


def can_run(node: Node) -> bool:
    """Return whether a node makes tensors, without a graph of its own or a size that only the data tells."""
    runs_graph = any(each.op == "get_attr" and value(each) is None for each in node.all_input_nodes)
    makes_tensors = node.op in ("call_function", "call_method") and next(tensors_in(node), None) is not None
    return makes_tensors and not runs_graph and not node.meta.get("unbacked_bindings")


def enter_autocast(stack: contextlib.ExitStack, *settings: Any) -> contextlib.ExitStack:
    """Open a region of autocast, which ends when it or the stack is closed."""
    region = stack.enter_context(contextlib.ExitStack())
    region.enter_context(torch.autocast(*settings))
    return region
