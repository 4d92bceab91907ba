"""A block's graph as an eager function, with every rewrite that saves a launch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import PythonCode

from wavenorm._dispatch import modes
from wavenorm._patch.blocks.gemms import reuse_gradients, share_casts
from wavenorm._patch.blocks.matrices import keep_matrices
from wavenorm._patch.blocks.rehearsal import Load
from wavenorm._patch.replaced import is_patched_norm
from wavenorm._rewrite.graph.aliasing import analysis, storages, switches_mode
from wavenorm._rewrite.graph.calls import is_view, parse, value, written_name
from wavenorm._rewrite.graph.decision import DeclinedError
from wavenorm._rewrite.graph.examples import enter_autocast
from wavenorm._rewrite.graph.queries import remove_queries
from wavenorm._rewrite.norms.decide import rewrite_all
from wavenorm._rewrite.norms.match import Match
from wavenorm._rewrite.norms.profit import for_autocast, is_channels_last
from wavenorm._runtime.torch_private import ENTER_AUTOCAST, EXIT_AUTOCAST, INERT_CALLS, OWN_OPS, SET_GRAD

NO_GAIN = "its norms have no neighbour to take"
_STRIDES = (
    "its sum or its result has strides that no memory format gives; in a sum, put the contiguous term first"
)
GAINLESS = (NO_GAIN, _STRIDES)


class Rules(NamedTuple):
    """Whether a rewrite keeps images channels-last, and whether it may draw dropout's masks."""

    preserve_format: bool
    fuses_dropout: bool


class Fused(NamedTuple):
    """A rewritten graph."""

    run: Callable[..., Any]
    load: Load
    # What each wavenorm call computes.
    calls: tuple[str, ...]


def fuse(module: GraphModule, rules: Rules) -> Fused:
    """Rewrite one of Dynamo's graphs, or raise `DeclinedError` if plain `patch` is the better choice."""
    graph, policy = module.graph, _Policy(rules)
    _check_runs_eagerly(module)
    remove_queries(graph)
    decisions = list(rewrite_all(graph, policy))
    # In the graph such a norm would run as plain PyTorch, where its own module runs a kernel.
    for node, decision in decisions:
        if not decision.fused and _in_patched_norm(node):
            raise DeclinedError(f"a norm in it cannot be rewritten: {decision.reason}")
    if not policy.gains:
        declined = (decision.reason for _, decision in decisions if not decision.fused)
        raise DeclinedError(next(declined, _STRIDES if policy.was_offered_gains else NO_GAIN))
    remove_queries(graph)
    share_casts(graph)
    reuse_gradients(graph)
    keep_matrices(graph)
    load = _loader(module)
    return Fused(load(lambda each: each), load, tuple(each.what for _, each in decisions if each.fused))


@dataclasses.dataclass
class _Policy:
    rules: Rules
    gains: bool = False
    # Only its strides can stop a match that `adapt` has taken.
    was_offered_gains: bool = False

    def adapt(self, match: Match) -> Match:
        if match.has("dropout_p") and not self.rules.fuses_dropout:
            raise DeclinedError("its dropout may be recomputed")
        # Eager code may hook a sum that it keeps, which the norm's share of the gradient would bypass.
        if match.trains and storages(match.others.get("sum")) & analysis(match.result.graph).returned:
            raise DeclinedError("its sum leaves the block")
        self.was_offered_gains |= _saves_a_launch(match)
        match, input = for_autocast(match), value(match.input)
        if not self.rules.preserve_format or match.is_row or input.dim() < 4:
            return match
        # The example values have torch's own strides. After a norm that keeps channels-last, a tensor
        # that was traced as contiguous may be channels-last too.
        is_image = is_channels_last(input) or input.is_contiguous()
        asks = any(parse(node).name == "contiguous" for node in match.absorbed) or _is_viewed(match.result)
        return match.plus(memory_format=torch.preserve_format) if is_image and not asks else match

    def approve(self, match: Match) -> str:
        if (reason := modes.unsupported_device(value(match.input).device.type)) is not None:
            raise DeclinedError(reason)
        self.gains |= _saves_a_launch(match)
        return "it saves a launch"


def _saves_a_launch(match: Match) -> bool:
    return match.takes_bias or not all(is_view(each) or _in_patched_norm(each) for each in match.steps)


def _is_viewed(node: Node) -> bool:
    """Return whether a `view` needs a value's strides."""
    return any(parse(user).name == "view" or (is_view(user) and _is_viewed(user)) for user in node.users)


def _in_patched_norm(node: Node) -> bool:
    return any(is_patched_norm(kind) for _, kind in node.meta.get("nn_module_stack", {}).values())


def _check_runs_eagerly(module: GraphModule) -> None:
    # Dynamo's version of an `autograd.Function` has no second derivative.
    if any(isinstance(child, GraphModule) for child in module.children()):
        raise DeclinedError("it holds an autograd.Function, a checkpointed region or traced control flow")
    # As an operator, such a call would cost the host more than it does now.
    if any(getattr(node.target, "__module__", None) == OWN_OPS for node in module.graph.nodes):
        raise DeclinedError("it calls wavenorm itself")
    for name in map(written_name, filter(switches_mode, module.graph.nodes)):
        if not name.startswith((ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD, *INERT_CALLS)):
            raise DeclinedError(f"it calls {name}, which an exception in a graph would leave in force")


def _loader(module: GraphModule) -> Load:
    """Return a graph's code, which keeps none of its example values alive."""
    # Dynamo goes on to read the inputs of its own graph.
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    owner = module if graph.find_nodes(op="get_attr") else None
    switches = _close_autocasts(graph)
    return functools.partial(_load, graph.python_code("self"), owner, switches)


def _load(
    code: PythonCode, owner: GraphModule | None, switches: bool, replace: Callable[[Any], Any]
) -> Callable[..., Any]:
    exec(code.src, namespace := {name: replace(each) for name, each in code.globals.items()})
    forward = functools.partial(namespace["forward"], owner)

    def restoring(*inputs: Any) -> Any:
        with contextlib.ExitStack() as stack, torch.set_grad_enabled(torch.is_grad_enabled()):
            return forward(stack, *inputs)

    return restoring if switches else forward


def _close_autocasts(graph: Graph) -> bool:
    """If a graph switches a mode, give it an `ExitStack` as its first input, and put its autocasts on that.

    A graph has no `with`, and checkpointing ends each recomputation with an exception.
    """
    names = {node: written_name(node) for node in graph.nodes}
    if {ENTER_AUTOCAST, SET_GRAD}.isdisjoint(names.values()):
        return False
    with graph.inserting_before():
        stack = graph.placeholder("stack")
    for node, name in names.items():
        if name == ENTER_AUTOCAST:
            node.target, node.args = enter_autocast, (stack, *node.args)
        elif name == EXIT_AUTOCAST:
            node.op, node.target = "call_method", "close"
    return True
