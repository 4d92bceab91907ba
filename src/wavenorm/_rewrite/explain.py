"""`wavenorm.explain`: what the backend would decide, and why."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from wavenorm._rewrite.graph.decision import Decision
from wavenorm._rewrite.passes import read_options, rewrite_module
from wavenorm._rewrite.summary import grouped, without_suffixes, wrapped
from wavenorm._runtime.torch_private import pytree


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The backend's decisions, in the order of the graph. `print` shows them by reason."""

    decisions: tuple[Decision, ...]

    def __str__(self) -> str:
        if not self.decisions:
            return (
                "No norm or GEMM was found in the code that Dynamo compiles. For wavenorm's own, use plan()."
            )
        sections = collections.defaultdict(list)
        for each in sorted(self.decisions, key=lambda each: not each.fused):
            sections[each.fused, without_suffixes(each.reason)].append(each)
        lines = [f"{sum(each.fused for each in self.decisions)} of {len(self.decisions)} fused"]
        for (fused, _), decisions in sections.items():
            lines.append(wrapped(f"{len(decisions)} {'' if fused else 'not '}fused: {decisions[0].reason}"))
            lines += grouped((each.where, each.what) for each in decisions)
        return "\n".join(lines)


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> Explanation:
    """Return what `torch.compile(fn, backend="wavenorm", options=options)` would do.

    There is a decision for each norm and each GEMM. With a `target` such as "gfx942", which need not be
    present, the tensors may be on any device, and a cost model decides in place of autotuning.

    This calls `fn(*args, **kwargs)` once, without Inductor. Like torch's own
    `explain`, it makes functions that were compiled earlier compile again.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, such as (x,), but got {type(args).__name__}")
    policy = read_options(None, options, target)
    decisions: list[Decision] = []

    def record(graph: GraphModule, _example_inputs: Sequence[Any]) -> Callable[..., Any]:
        decisions.extend(rewrite_module(_copy(graph), policy))
        return graph.forward

    torch.compiler.reset()
    try:
        torch.compile(fn, backend=record)(*args, **(kwargs or {}))
    finally:
        torch.compiler.reset()
    return Explanation(tuple(decisions))


def _copy(module: GraphModule) -> GraphModule:
    """Return a module whose graphs are its own, and whose example values are shared."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copied = GraphModule(module, graph)
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(copied, name, _copy(child))
    return copied


pytree.register_dataclass(Explanation, serialized_type_name="wavenorm.Explanation")
