"""The channel norms as routing sees them, and the schemas of their ops."""

import operator
from collections.abc import Sequence
from typing import Any

from wavenorm._channels import buffers, checks, planner, reference
from wavenorm._channels.norm import PARAMETERS, RUNNING, SIGNED, ChannelNorm, Inputs, Request
from wavenorm._routing.call import register
from wavenorm._routing.family import Named, TrainableFamily

_PARAMETERS = ", ".join(f"Tensor? {name}" for name in PARAMETERS)
_NORM = (
    "bool pooled, int? groups, bool frozen, float eps, str? activation, ScalarType out_dtype, "
    "MemoryFormat memory_format"
)
_FORWARD = (
    f"(Tensor input, Tensor? post_residual, {_PARAMETERS}, Tensor? running_mean, Tensor? running_var,"
    f" {_NORM}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    f"(Tensor grad_output, Tensor input, Tensor? post_residual, Tensor? output, {_PARAMETERS}, Tensor mean,"
    f" Tensor rstd, bool[] needed, ScalarType input_dtype, ScalarType? residual_dtype, {_NORM}) -> Tensor[]"
)
_get_others = operator.itemgetter(*PARAMETERS, "mean", "rstd")


def _autocast_op(kind: str) -> str:
    return f"aten::{kind}_norm"


def _result(tensors: Named) -> Any:
    return tensors["output"]


def _keep(
    tensors: Named, norm: ChannelNorm, needed: Sequence[bool]
) -> tuple[tuple[Any, ...], tuple[Any, ...], list[Any]]:
    """Keep the input, the parameters and the statistics.

    An activation after a residual also needs that, or else the output, which the next layer keeps anyway.
    """
    input, residual = tensors["input"], tensors["post_residual"]
    if residual is None or norm.activation is None:
        return (input, None, None, *_get_others(tensors)), (input.dtype, None), []
    argument = (None, tensors["output"]) if norm.activation in SIGNED else (residual, None)
    return (input, *argument, *_get_others(tensors)), (input.dtype, residual.dtype), []


CHANNELS = TrainableFamily(
    name="channel_norm",
    inputs=Inputs,
    options=checks.Options,
    norm=ChannelNorm,
    request=Request,
    outputs=("output", "mean", "rstd", "variance"),
    backward_inputs=("grad_output", "input", "post_residual", "output", *PARAMETERS, "mean", "rstd"),
    resolve=checks.resolve,
    check_against=checks.check_against,
    autocast_op=_autocast_op,
    result=_result,
    keep=_keep,
    forward_outputs=buffers.forward_outputs,
    backward_outputs=buffers.backward_outputs,
    plan_forward=planner.plan_forward,
    plan_backward=planner.plan_backward,
    reference=reference.channel_norm,
    statistics=reference.statistics,
    gradients=reference.gradients,
    updated=RUNNING,
    track=reference.track,
)
register(CHANNELS, _FORWARD, _BACKWARD)
