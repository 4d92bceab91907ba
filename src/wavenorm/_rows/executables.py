"""Plans for the present device, made once for each set of shapes and kept ready to run."""

import functools
from collections.abc import Mapping, Sequence

import torch

from wavenorm._layout import Signature, Spec
from wavenorm._plan import Plan
from wavenorm._rows import planner
from wavenorm._rows.checks import check_against
from wavenorm._rows.norm import BACKWARD_INPUTS, Inputs, Request, RowNorm
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable
from wavenorm._target import device_target

# Enough for every sequence length of a serving loop. An evicted entry costs a plan, not a compile.
CACHE_SIZE = 8192


def dtype_refusal(norm: RowNorm, dtypes: Sequence[torch.dtype]) -> str | None:
    """Return why no kernel takes a norm on tensors of these dtypes, or None."""
    return dispatch.unsupported_dtype(
        [*dtypes, norm.sum_dtype, norm.out_dtype, norm.rounding or torch.float32]
    )


def refusal(norm: RowNorm, dtypes: Sequence[torch.dtype], device: torch.device) -> str | None:
    """Return why no kernel runs a norm on this device, whatever its shape, or None."""
    return dtype_refusal(norm, dtypes) or dispatch.unsupported_device(device.type)


@functools.lru_cache(CACHE_SIZE)
def forward(norm: RowNorm, statistics: bool, *signatures: Signature) -> Executable | str:
    """Return the forward pass for tensors in the order of `Inputs`, or why there is none."""
    inputs = _specs(Inputs._fields, signatures)
    return _checked_refusal(norm, inputs) or _ready(
        planner.plan_forward(norm, inputs, statistics, device_target(inputs["input"].device))
    )


@functools.lru_cache(CACHE_SIZE)
def backward(norm: RowNorm, request: Request, *signatures: Signature) -> Executable | str:
    """Return the backward pass for tensors in the order of `BACKWARD_INPUTS`, or why there is none."""
    inputs = _specs(BACKWARD_INPUTS, signatures)
    return _checked_refusal(norm, inputs) or _ready(
        planner.plan_backward(norm, inputs, request, device_target(inputs["input"].device))
    )


def _specs(names: Sequence[str], signatures: Sequence[Signature]) -> dict[str, Spec]:
    return {name: Spec(*fields) for name, fields in zip(names, signatures, strict=True) if fields is not None}


def _checked_refusal(norm: RowNorm, inputs: Mapping[str, Spec]) -> str | None:
    check_against(norm, inputs)
    reason = refusal(norm, [spec.dtype for spec in inputs.values()], inputs["input"].device)
    if reason is None and any(spec.lazy and spec.numel for spec in inputs.values()):
        # Such a call goes on to the op, for which the dispatcher writes the values out.
        return "a tensor's values are not in its memory"
    return reason


def _ready(plan: Plan) -> Executable | str:
    return plan.reason or Executable(plan)
