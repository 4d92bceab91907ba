"""BatchNorm's steps on one rank's share of a batch, between which the ranks exchange their sums.

With the whole batch's statistics in hand, applying and summing are those of a frozen norm.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from wavenorm._channels import planner, reference
from wavenorm._channels.norm import ChannelNorm, Inputs, Request
from wavenorm._layout import Signature, Spec, signatures
from wavenorm._plan import Plan
from wavenorm._routing import executables
from wavenorm._routing.caches import plan_cache
from wavenorm._routing.family import present
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable
from wavenorm._target import Target, device_target

Tensors = Mapping[str, Tensor]


def moments(input: Tensor, norm: ChannelNorm) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and centred sum of squares. With no values, both are zero."""
    count, measuring = input.numel() // max(input.shape[1], 1), norm._replace(momentum=None)
    if count == 0:
        zeros = input.new_zeros(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
        return zeros, zeros
    found = _run(planner.plan_measure, measuring, None, {"input": input})
    found = found or reference.statistics(Inputs(input, *[None] * 8), measuring)
    return found["mean"][0], found["variance"][0] * (count - 1) if count > 1 else torch.zeros_like(
        found["mean"][0]
    )


def apply(inputs: Inputs[Tensor], norm: ChannelNorm) -> Tensors:
    """Return the output, `mean` and `rstd`, where the running statistics are the whole batch's."""
    frozen = _frozen(norm)
    found = _run(_plan_apply, frozen, None, present(inputs._fields, inputs))
    return found or reference.channel_norm(inputs, frozen) | reference.statistics(inputs, frozen)


def sums(saved: Tensors, norm: ChannelNorm, request: Request) -> Tensors:
    """Return the gradients that need no other rank, by input name. The request is not for the input's."""
    found = _run(planner.plan_backward, _frozen(norm), request, saved)
    if found is None:
        return reference.gradients(saved, _frozen(norm), request)
    return {name: found[gradient] for name, gradient in request.gradients().items()}


def input_gradient(
    saved: Tensors, norm: ChannelNorm, request: Request, drift: Tensor, stretch: Tensor
) -> Tensor:
    """Return `rstd * (grad * weight - drift - x * stretch)`, for a request of that alone."""
    means = {"drift": drift[None], "stretch": stretch[None]}
    found = _run(planner.plan_apply_backward, norm._replace(momentum=None), request, {**saved, **means})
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


def _plan_apply(norm: ChannelNorm, specs: Mapping[str, Spec], _request: None, target: Target) -> Plan:
    return planner.plan_forward(norm, specs, True, target)


def _run(
    plan: Callable[..., Plan], norm: ChannelNorm, request: Request | None, tensors: Tensors
) -> dict[str, Tensor] | None:
    """Run a step's kernels, or return None if the reference must."""
    if dispatch.disabled():
        return None
    executable: Executable | str = "the ranks' steps take plain tensors, outside any tracer"
    if dispatch.direct(tensors.values()):
        executable = _executable(plan, norm, request, tuple(tensors), *signatures(tensors.values()))
    if isinstance(executable, str):
        dispatch.report_fallback(executable, tensors["input"].device.type)
        return None
    return executable.run(dict(tensors))


@plan_cache
def _executable(
    plan: Callable[..., Plan],
    norm: ChannelNorm,
    request: Request | None,
    names: tuple[str, ...],
    *described: Signature,
) -> Executable | str:
    specs = executables.specs_by_name(names, described)
    device = specs["input"].device
    reason = executables.refusal(norm, specs.values(), device) or executables.memory_refusal(specs)
    return reason or executables.ready(plan(norm, specs, request, device_target(device)))
