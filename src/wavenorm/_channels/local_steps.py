"""BatchNorm's steps on one rank's share of a batch, between which the ranks exchange their sums.

With the whole batch's statistics in hand, applying and summing are those of a frozen norm.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from wavenorm._channels import planner, reference
from wavenorm._channels.norm import ChannelNorm, Inputs, Request
from wavenorm._routing import executables
from wavenorm._routing.family import present
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable

Tensors = Mapping[str, Tensor]


def moments(input: Tensor, norm: ChannelNorm) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and centred sum of squares. With no values, both are zero."""
    count, measuring = input.numel() // max(input.shape[1], 1), norm._replace(momentum=None)
    if count == 0:
        zeros = input.new_zeros(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
        return zeros, zeros
    found = _run(planner.plan_measure, measuring, {"input": input})
    found = found or reference.statistics(Inputs(input, *[None] * 8), measuring)
    mean = found["mean"][0]
    return mean, found["variance"][0] * (count - 1) if count > 1 else torch.zeros_like(mean)


def apply(inputs: Inputs[Tensor], norm: ChannelNorm) -> Tensors:
    """Return the output, `mean` and `rstd`, where the running statistics are the whole batch's."""
    frozen = _frozen(norm)
    found = _run(planner.plan_forward, frozen, present(inputs._fields, inputs), True)
    return found or reference.channel_norm(inputs, frozen) | reference.statistics(inputs, frozen)


def sums(saved: Tensors, norm: ChannelNorm, request: Request) -> Tensors:
    """Return the gradients that need no other rank, by input name. The request is not for the input's."""
    found = _run(planner.plan_backward, _frozen(norm), saved, request)
    if found is None:
        return reference.gradients(saved, _frozen(norm), request)
    return {name: found[gradient] for name, gradient in request.gradients().items()}


def input_gradient(
    saved: Tensors, norm: ChannelNorm, request: Request, drift: Tensor, stretch: Tensor
) -> Tensor:
    """Return `rstd * (grad * weight - drift - x * stretch)`, for a request of that alone."""
    means = {"drift": drift[None], "stretch": stretch[None]}
    found = _run(planner.plan_apply_backward, norm._replace(momentum=None), {**saved, **means}, request)
    if found is not None:
        return found["grad_input"]
    input = saved["input"].to(drift.dtype)
    mean, rstd, drift, stretch = (
        each.reshape(-1, *[1] * (input.dim() - 2)) for each in (saved["mean"], saved["rstd"], drift, stretch)
    )
    frozen = reference.gradients({**saved, "input": input}, _frozen(norm), request)["input"]
    return (frozen - rstd * (drift + (input - mean) * rstd * stretch)).to(request.input_dtype)


def _frozen(norm: ChannelNorm) -> ChannelNorm:
    return norm._replace(frozen=True, momentum=None)


def _run(
    plan: executables.Planner, norm: ChannelNorm, tensors: Tensors, *details: Request | bool
) -> dict[str, Tensor] | None:
    """Run a step's kernels, or return None if the reference must."""
    if dispatch.disabled():
        return None
    executable: Executable | str = "the ranks' steps take plain tensors, outside any tracer"
    if dispatch.direct(tensors.values()):
        executable = executables.planned(plan, norm, tensors, *details)
    if isinstance(executable, str):
        dispatch.report_fallback(executable, tensors["input"].device.type)
        return None
    return executable.run(dict(tensors))
