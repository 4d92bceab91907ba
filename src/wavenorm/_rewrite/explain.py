"""`wavenorm.explain`: what the backend would decide, and why."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from wavenorm._rewrite.backend import read_options, rewrite_module
from wavenorm._rewrite.decide import Decision


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The backend's decisions, in the order of the graph. `print` shows them as a table."""

    decisions: tuple[Decision, ...]

    def __str__(self) -> str:
        if not self.decisions:
            return "No norm was found in the code that Dynamo compiles."
        rows = [("where", "what", "fused", "reason")]
        rows += [
            (each.where, each.what, "yes" if each.fused else "no", each.reason) for each in self.decisions
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Explanation:
    """Return what `torch.compile(fn, backend="wavenorm", options=options)` would do with each norm.

    This calls `fn(*args, **kwargs)` once, with the rewrites but without Inductor. Like torch's own
    `explain`, it makes functions that were compiled earlier compile again.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, such as (x,), but got {type(args).__name__}")
    policy, _ = read_options(None, options)
    decisions: list[Decision] = []

    def record(graph: GraphModule, _example_inputs: Sequence[Any]) -> Callable[..., Any]:
        decisions.extend(rewrite_module(graph, policy))
        return graph.forward

    torch.compiler.reset()
    try:
        torch.compile(fn, backend=record)(*args, **(kwargs or {}))
    finally:
        torch.compiler.reset()
    return Explanation(tuple(decisions))


pytree.register_dataclass(Explanation, serialized_type_name="wavenorm.Explanation")
