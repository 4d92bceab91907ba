"""A guarded trace: one kind of call to a module as one wavenorm call, or the reason that it is not."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from wavenorm._core.layout import memory_order, meta_of
from wavenorm._dispatch import modes
from wavenorm._functions import FUNCTIONS
from wavenorm._patch import bytecode
from wavenorm._patch.guards import Child, Guards, as_meta
from wavenorm._patch.tracer import Tracer, Untraceable
from wavenorm._rewrite.graph.calls import activation, adds_one, is_cast, is_view, parse, skip_views, value
from wavenorm._rewrite.graph.decision import DeclinedError
from wavenorm._rewrite.norms.decide import rewrite
from wavenorm._rewrite.norms.match import Match
from wavenorm._rewrite.norms.profit import is_channels_last

# Steps that the kernels lack, but that a norm module may end with. They run as they did.
_TRAILING = ("dropout", "hardswish", "hardtanh", "leaky_relu", "mish", "elu", "selu", "tanh")


@dataclasses.dataclass
class GuardedTrace:
    """The outcome of one trace. It holds for as long as its guards do."""

    # The guards of its arguments, and all its others.
    arguments: Sequence[Any]
    guards: Guards
    # Why the module's own `forward` must run, or None. DTensors may have a reason where others have none.
    reason: str | None = None
    dtensor_reason: str | None = None
    # Whether the module reduces anything, as a norm does.
    reduces: bool = False
    # Whether the call itself was at fault, as one of the wrong shape is.
    raised: bool = False
    # The sizes that are written into `graph`, or None if it suits these arguments alone.
    sizes: frozenset[int] | None = None
    # The rewritten trace. It takes the module, the arguments, and what `guards.check` returns.
    graph: Graph | None = None
    # Why no kernel runs on the arguments' device, and the device's type.
    fallback: tuple[str, str] | None = None

    @functools.cached_property
    def replacement(self) -> Callable[..., Any] | None:
        """The graph as a function."""
        if self.graph is None:
            return None
        code = self.graph.python_code("module")
        exec(code.src, namespace := dict(code.globals))
        return functools.partial(namespace["forward"], None)

    @functools.cached_property
    def is_one_call(self) -> bool:
        """Whether all that it does is to count batches and call wavenorm, on attributes that are plain."""
        if self.graph is None or self.guards.missing:
            return False
        *counting, call, output = (node for node in self.graph.nodes if node.op != "placeholder")
        plain = not any(isinstance(guard, Child) for guard in self.guards.attributes.values())
        return plain and call.target in FUNCTIONS and output.args == (call,) and all(map(adds_one, counting))

    def refused(self, reason: str, sizes: frozenset[int] | None = None) -> "GuardedTrace":
        """Return a refusal of the same calls, whatever the attributes and the variables are."""
        return GuardedTrace(self.arguments, Guards(), reason, reason, self.reduces, self.raised, sizes)

    def covers(self, arguments: Sequence[Any]) -> bool:
        """Return whether arguments differ from the traced ones only in sizes that cannot matter."""
        if (sizes := self.sizes) is None or len(arguments) != len(self.arguments):
            return False
        pairs = zip(self.arguments, arguments, strict=True)
        return all(_relaxed(ours, sizes, ours) == _relaxed(theirs, sizes, ours) for ours, theirs in pairs)


def trace_call(
    tracer: Tracer, arguments: Sequence[Any], names: Sequence[str], preserve_format: bool
) -> GuardedTrace:
    """Trace a call, given the guards of its arguments, and rewrite the trace."""
    trace, policy = GuardedTrace(arguments, tracer.guards), _Policy(preserve_format)
    try:
        tracer.run(arguments, names)
        match = _rewrite(tracer.graph, policy)
    except (Untraceable, DeclinedError) as error:
        trace.reason = trace.dtensor_reason = str(error)
        # A sum that is no mean at this size may be one at another.
        trace.sizes = None if tracer.specialized or "sum" in tracer.scan.names else frozenset()
    except Exception as error:
        reason = f"tracing it raises {type(error).__name__}: {error}".splitlines()[0]
        trace.reason, trace.dtensor_reason, trace.raised = reason, reason, True
    else:
        # A decomposed GroupNorm has axes too, and the code may hold their sizes.
        axes = (*match.axes, *[1] * (not match.is_row))
        trace.sizes = None if tracer.specialized else frozenset(match.shape[axis] for axis in axes)
        device = value(match.input).device.type
        trace.fallback = (why, device) if (why := modes.unsupported_device(device)) else None
        trace.graph = tracer.graph
        if tracer.scan.names & bytecode.DTENSOR_API:
            trace.dtensor_reason = "it handles DTensors itself"
        elif not match.is_row:
            trace.dtensor_reason = "only LayerNorm and RMSNorm take DTensors"
    trace.reduces = tracer.reduces
    trace.guards.globals = None if tracer.globals.is_empty else tracer.globals
    # If the trace changed a variable, so would each further one.
    return trace if tracer.globals.is_unchanged() else trace.refused(bytecode.CHANGES_GLOBALS, frozenset())


@dataclasses.dataclass
class _Policy:
    preserve_format: bool
    matches: list[Match] = dataclasses.field(default_factory=list)

    def adapt(self, match: Match) -> Match:
        if match.has("dropout_p"):
            raise DeclinedError("patch keeps torch's random numbers")
        input = value(match.input)
        axes = list(range(input.dim()))
        formats = [axes, [0, *axes[2:], 1]] if input.dim() > 3 else [axes]
        if match.kind == "batch" and memory_order(meta_of(input), torch.preserve_format) not in formats:
            raise DeclinedError("for such an input, its output's strides depend on which kernel torch picks")
        # A 3-D input with dense channels is a transposed sequence, which has no channels-last format.
        keeps = self.preserve_format and not match.is_row and input.dim() > 3 and is_channels_last(input)
        if keeps and not any(is_view(node) and not is_cast(node) for node in _descendants(match.result)):
            return match.plus(memory_format=torch.preserve_format)
        return match

    def approve(self, match: Match) -> str:
        self.matches.append(match)
        return "patch takes every legal rewrite"


def _rewrite(graph: Graph, policy: _Policy) -> Match:
    """Rewrite a trace and return its norm. Raise if it is more or less than one."""
    before = set(graph.nodes)
    given = [each for node in graph.find_nodes(op="placeholder") if (each := value(node)) is not None]
    if reason := modes.unsupported_dtype([each.dtype for each in given if each.is_floating_point()]):
        raise DeclinedError(reason)
    decisions = [decision for _, decision in itertools.islice(rewrite(graph, policy), 2)]
    if declined := [decision.reason for decision in decisions if not decision.fused]:
        raise DeclinedError(declined[0])
    if len(decisions) != 1:
        raise DeclinedError("it holds several norms" if decisions else "it does not normalize")
    (match,) = policy.matches
    if match.has("quant"):
        raise DeclinedError("it also quantizes")
    call = next(user for user in match.input.users if user not in before and user.op == "call_function")
    for node in (skip_views(match.input), *(each for each in _descendants(call) if each in before)):
        name = parse(node).name
        if node.op.startswith("call") and not (is_view(node) or activation(node) or name in _TRAILING):
            raise DeclinedError(f"its {name} is not one of the kernels' steps")
    return match


def _descendants(node: Node) -> list[Node]:
    """Return the nodes that depend on one, in the graph's order."""
    found = {node: None}
    for each in node.graph.nodes:
        if any(input in found for input in each.all_input_nodes):
            found[each] = None
    return list(found)[1:]


def _relaxed(guard: Any, sizes: frozenset[int], traced: Any) -> Any:
    """Keep of a tensor's guard what decides broadcasting and an output's strides, and the fixed sizes."""
    meta, like = as_meta(guard), as_meta(traced)
    if meta is None or like is None or len(meta.shape) != len(like.shape):
        return guard
    shape = [size if old in sizes else min(size, 2) for size, old in zip(meta.shape, like.shape, strict=True)]
    broadcast = [stride == 0 for stride in meta.strides]
    return guard[0], shape, broadcast, memory_order(meta, torch.preserve_format), meta.dtype, meta.device
