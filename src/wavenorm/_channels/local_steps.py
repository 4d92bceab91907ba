"""BatchNorm's steps on one rank's share of a batch, between which the ranks exchange their sums.

Each step has its kernels and its plain PyTorch. They exchange the same values, so ranks may differ in
which they run. With the whole batch's statistics in hand, summing is that of a frozen norm.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from wavenorm._channels import planner, reference
from wavenorm._channels.norm import RUNNING, ChannelNorm, Inputs, Request
from wavenorm._layout import signatures
from wavenorm._routing import executables
from wavenorm._routing.family import present
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable

Tensors = Mapping[str, Tensor]


def share(input: Tensor, norm: ChannelNorm) -> Tensor:
    """Return each channel's count, mean and centred sum of squares. With no values, all are zero."""
    measuring = norm._replace(momentum=None)
    if found := _run(planner.plan_measure, measuring, {"input": input}):
        return found["share"]
    count = input.numel() // max(input.shape[1], 1)
    found = reference.statistics(Inputs(input, *[None] * 8), measuring)
    mean, zeros = found["mean"][0], torch.zeros_like(found["mean"][0])
    squares = found["variance"][0] * (count - 1) if count > 1 else zeros
    return torch.stack([zeros + count, mean if count else zeros, squares], 1)


def merge(shares: Tensor, inputs: Inputs[Tensor], norm: ChannelNorm) -> Tensors:
    """Return the whole batch's `mean`, `rstd` and `total` count, and move the running statistics."""
    names = () if norm.momentum is None else (*RUNNING, "batches")
    tensors = {"input": shares, **present(names, [getattr(inputs, name) for name in names])}
    if found := _run(planner.plan_merge, norm, tensors):
        return {name: found[name] for name in ("mean", "rstd", "total")}
    counts, means, parts = shares.unbind(2)
    count = counts.sum(0, keepdim=True).clamp(min=1)
    mean = (means * counts).sum(0, keepdim=True) / count
    squares = (parts + counts * (means - mean).square()).sum(0, keepdim=True)
    if norm.momentum is not None:
        measured = zip((mean, squares / (count - 1)), RUNNING, strict=True)
        reference.move(
            inputs, norm, [new.where(count > 1, getattr(inputs, name))[0] for new, name in measured]
        )
    return {"mean": mean, "rstd": torch.rsqrt(squares / count + norm.eps), "total": count}


def apply(inputs: Inputs[Tensor], norm: ChannelNorm, mean: Tensor, rstd: Tensor) -> Tensor:
    """Return the output."""
    tensors = present(inputs._fields[:4], inputs[:4]) | {"mean": mean, "rstd": rstd}
    if found := _run(planner.plan_apply, norm._replace(momentum=None), tensors):
        return found["output"]
    return reference.applied(inputs, norm, mean, rstd)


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
    means = {"drift": drift, "stretch": stretch}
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
    plan: executables.Planner, norm: ChannelNorm, tensors: Tensors, *details: Request
) -> dict[str, Tensor] | None:
    """Run a step's kernels, or return None if the reference must."""
    if dispatch.disabled():
        return None
    executable: Executable | str = "the ranks' steps take plain tensors, outside any tracer"
    with dispatch.past_default_device(tensors.values()):
        if dispatch.direct(tensors.values()):
            executable = executables.planned(
                plan, norm, details, tuple(tensors), *signatures(tensors.values())
            )
        if not isinstance(executable, str):
            return executable.run(dict(tensors))
    dispatch.report_fallback(executable, tensors["input"].device.type)
    return None
