"""Plans a row norm for `wavenorm.plan`."""

import dataclasses

import torch

from wavenorm._layout import VECTOR_BYTES, Spec, spec_of
from wavenorm._plan import Plan
from wavenorm._rows import executables, planner
from wavenorm._rows.norm import Inputs, Request, RowNorm
from wavenorm._runtime import dispatch
from wavenorm._target import Target, device_target


def plan_call(inputs: Inputs[torch.Tensor], norm: RowNorm, target: Target | None) -> Plan:
    """Plan a call for a target, or else for its tensors' device."""
    device = inputs.input.device
    dtypes = [tensor.dtype for tensor in inputs.present().values()]
    reason = dispatch.unsupported_subclass(inputs) or executables.dtype_refusal(norm, dtypes)
    if target is None:
        reason = reason or (
            dispatch.DISABLED if dispatch.disabled() else dispatch.unsupported_device(device.type)
        )
    if reason is not None:
        return Plan(None if target is None else target.name, reason)

    target = target or device_target(device)
    specs = {name: _spec(tensor) for name, tensor in inputs.present().items()}
    needed = tuple(
        tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs
    )
    forward = planner.plan_forward(norm, specs, any(needed), target)
    if not (forward.applicable and any(needed)):
        return forward
    return dataclasses.replace(forward, backward=_plan_backward(forward, norm, needed, target))


def _plan_backward(forward: Plan, norm: RowNorm, needed: tuple[bool, ...], target: Target) -> Plan:
    """Plan for gradients that are laid out like the outputs."""
    inputs, outputs = dict(forward._buffers.inputs), dict(forward._buffers.outputs)
    residual = inputs.pop("residual", None)
    request = Request(needed, inputs["input"].dtype, None if residual is None else residual.dtype)
    inputs["grad_output"] = outputs.pop("output")
    if residual is not None:
        inputs["input"] = inputs["grad_sum"] = outputs.pop("sum")
    return planner.plan_backward(norm, {**inputs, **outputs}, request, target)


def _spec(tensor: torch.Tensor) -> Spec:
    """Storage is aligned wherever it lives, so this works for tensors that have none."""
    return spec_of(tensor)._replace(aligned=tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0)
