"""Gathers a graph's updates of running statistics, which would otherwise take launches of their own.

The operator is pure, so Inductor moves each BatchNorm's mean, variance and count of batches. If the graph
writes them all at once, it does so for dozens of norms in one launch.
"""

import collections
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from wavenorm._channelnorm.functional import batch_norm
from wavenorm._channelnorm.operands import RUNNING
from wavenorm._rewrite.graph.aliasing import storages
from wavenorm._rewrite.graph.calls import adds_one, is_plain, value
from wavenorm._rewrite.graph.edits import write_example
from wavenorm._runtime.torch_private import copy_each, inductor


def gather_updates(graph: Graph) -> None:
    """Let each update work on a copy, which Inductor never stores, and write those back at the end."""
    # With these settings, Inductor fails on an op that takes lists.
    unfused = inductor().config.fallback_by_default or inductor().config.disable_cpp_codegen
    if unfused or not (statistics := [*_running_statistics(graph)]):
        return
    inputs = graph.find_nodes(op="placeholder")
    holders = collections.Counter(storage for node in inputs for storage in storages(node))
    # Nothing else may see such a buffer, and so tell when it changed.
    private = {each for each in inputs if _is_buffer(each) and holders[min(storages(each))] == 1}
    moved = [each for each in statistics if each in private]
    devices = {value(each).device for each in moved}
    counts = [
        each for each in inputs if each in private and _is_count(each) and value(each).device in devices
    ]
    for buffers in (moved, counts):
        copies = {each: _copy_for_its_user(each) for each in buffers}
        if copies:
            with graph.inserting_before(graph.output_node()):
                graph.call_function(copy_each, ([*copies], [*copies.values()]))


def _running_statistics(graph: Graph) -> Iterator[Node]:
    for call in graph.find_nodes(op="call_function", target=batch_norm):
        if call.kwargs.get("training"):
            yield from (each for each in map(call.kwargs.get, RUNNING) if isinstance(each, Node))


def _is_buffer(node: Node) -> bool:
    tensor = value(node)
    return is_plain(tensor) and not tensor.requires_grad and len(node.users) == 1


def _is_count(buffer: Node) -> bool:
    """Return whether an integer goes up by one, as a count of batches does."""
    (user,), tensor = buffer.users, value(buffer)
    return adds_one(user) and tensor.dim() == 0 and tensor.dtype == torch.int64


def _copy_for_its_user(buffer: Node) -> Node:
    (user,) = buffer.users
    with buffer.graph.inserting_before(user):
        user.replace_input_with(buffer, copy := write_example("clone", buffer))
    return copy
