"""The channel norms as dispatch sees them."""

from collections.abc import Mapping
from typing import Any

from wavenorm._channelnorm import buffers, checks, counterpart, operands, planner, reference
from wavenorm._channelnorm.norm import ChannelNorm, Options
from wavenorm._core.layout import without
from wavenorm._dispatch.family import Family


def _untracked(inputs: Mapping[str, Any], norm: ChannelNorm) -> tuple[Mapping[str, Any], ChannelNorm]:
    """A checkpoint would otherwise save the running statistics, which the next forward pass overwrites."""
    if norm.momentum is None:
        return inputs, norm
    return without(inputs, *operands.STATE), norm._replace(momentum=None, gives_variance=True)


CHANNELS = Family(
    name="channel_norm",
    operands=tuple(operands.OPERANDS),
    options=Options,
    norm=ChannelNorm,
    resolve=checks.resolve,
    check=checks.check,
    autocast_op=lambda kind: f"aten::{kind}_norm",
    statistics=lambda norm, _: ("mean", "rstd", "variance") if norm.gives_variance else ("mean", "rstd"),
    forward_outputs=buffers.forward_outputs,
    plan_forward=planner.plan_forward,
    saved=lambda norm, present: [*operands.saved(norm, present), "mean", "rstd"],
    shared_gradients=lambda norm, *_: {} if norm.activation else {"post_residual": "grad_output"},
    backward_outputs=buffers.backward_outputs,
    plan_backward=planner.plan_backward,
    reference=reference.channel_norm,
    reference_statistics=reference.statistics,
    reference_gradients=reference.gradients,
    untracked=_untracked,
    track=reference.track,
    flattened=counterpart.flattened,
    by_torch=counterpart.by_torch,
)
