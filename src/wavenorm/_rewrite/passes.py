"""The rewriter's options, and its passes over a graph that Inductor will compile."""

import typing
from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule

from wavenorm._core.errors import ArgumentError
from wavenorm._core.target import named_target
from wavenorm._rewrite.gemms import decide as gemms
from wavenorm._rewrite.gemms.blas import keep_with_blas
from wavenorm._rewrite.gemms.siblings import join_siblings
from wavenorm._rewrite.graph.aliasing import analysis
from wavenorm._rewrite.graph.decision import Decision
from wavenorm._rewrite.graph.queries import remove_queries
from wavenorm._rewrite.layout import inductor_moves, move_to_channels_last
from wavenorm._rewrite.norms.decide import rewrite_all
from wavenorm._rewrite.norms.profit import BackendPolicy
from wavenorm._rewrite.norms.running import gather_updates
from wavenorm._rewrite.subclasses.unwrap import unwrap_weights
from wavenorm._runtime.torch_private import CHECKPOINT_OP, inductor


def read_options(
    mode: str | None, options: Mapping[str, Any] | None, target: str | None = None
) -> BackendPolicy:
    """Return the policy for the backend's options."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, such as {{'fuse': 'always'}}, but got {options!r}")
    others = {name.replace("-", "_"): setting for name, setting in (options or {}).items()}
    fuse, mode = others.pop("fuse", "auto"), others.pop("mode", mode)
    if fuse not in ("auto", "always"):
        raise ArgumentError(f"the option fuse must be 'auto' or 'always', but got {fuse!r}")
    if unknown := sorted(others.keys() - set(inductor().list_options())):
        raise ArgumentError(f"options must be 'fuse', 'mode' or Inductor's, but got {unknown[0]!r}")
    for name, setting in others.items():
        kind = inductor().config.get_type(name)
        if typing.get_origin(kind) is None and not isinstance(setting, kind):
            raise TypeError(f"the option {name} must be of type {kind.__name__}, but got {setting!r}")
    settings = {**inductor().list_mode_options(mode or "default"), **others}
    return BackendPolicy(fuse == "always", None if target is None else named_target(target), settings)


def rewrite_module(module: GraphModule, policy: BackendPolicy) -> list[Decision]:
    """Rewrite a graph, and the graphs of its checkpointed regions."""
    with inductor().config.patch(policy.settings):
        return _rewrite(module, policy, is_whole=True)


def _rewrite(module: GraphModule, policy: BackendPolicy, is_whole: bool) -> list[Decision]:
    unwrap_weights(module.graph, policy)
    remove_queries(module.graph)
    policy = policy.for_layout(inductor_moves(module.graph))
    if policy.moves_convolutions and is_whole:
        move_to_channels_last(module.graph, policy)
    # GEMMs go first, since one may take a whole norm.
    found = [*gemms.rewrite(module.graph, policy), *rewrite_all(module.graph, policy)]
    decisions = [decision for _, decision in sorted(found, key=lambda each: each[0])]
    keep_with_blas(module.graph, policy)
    join_siblings(module.graph)
    if is_whole:
        gather_updates(module.graph)
    module.recompile()
    regions = []
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == CHECKPOINT_OP:
            regions.append(getattr(module, node.args[0].target))
            analysis(module.graph).mark_observed(node, regions[-1].graph)
    for region in regions:
        decisions += _rewrite(region, policy, is_whole=False)
    return decisions
