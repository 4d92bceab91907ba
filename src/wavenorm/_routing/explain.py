"""Plans a call for `wavenorm.plan`."""

import dataclasses
from collections.abc import Collection

import torch

from wavenorm._layout import VECTOR_BYTES, Spec, spec_of
from wavenorm._plan import Plan
from wavenorm._routing import executables
from wavenorm._routing.family import Family, Inputs, Norm, TrainableFamily, present
from wavenorm._runtime import dispatch
from wavenorm._target import Target, device_target


def plan_call(family: Family, inputs: Inputs, norm: Norm, target: Target | None) -> Plan:
    """Plan a call for a target, or else for its tensors' device."""
    device = inputs.input.device
    reason = refusal(norm, inputs, device, target) or executables.gradient_refusal(family, inputs)
    if reason is not None:
        return Plan(None if target is None else target.name, reason)

    target = target or device_target(device)
    specs = {name: aligned_spec(tensor) for name, tensor in present(inputs._fields, inputs).items()}
    needed = tuple(
        tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs
    )
    forward = family.plan_forward(norm, specs, any(needed), target)
    if not (forward.applicable and any(needed) and isinstance(family, TrainableFamily)):
        return forward
    return dataclasses.replace(forward, backward=_plan_backward(family, forward, norm, needed, target))


def refusal(
    norm: Norm, tensors: Collection[torch.Tensor | None], device: torch.device, target: Target | None
) -> str | None:
    """Return why no kernel takes these tensors, on a target or else on their own device."""
    reason = dispatch.unsupported_subclass(tensors) or executables.dtype_refusal(norm, tensors)
    if reason is None and target is None:
        return dispatch.DISABLED if dispatch.disabled() else dispatch.unsupported_device(device.type)
    return reason


def _plan_backward(
    family: TrainableFamily, forward: Plan, norm: Norm, needed: tuple[bool, ...], target: Target
) -> Plan:
    """Plan for gradients that are laid out like the results."""
    specs = {**dict.fromkeys(family.inputs._fields), **forward._buffers.inputs, **forward._buffers.outputs}
    saved, details, _ = family.keep(specs, norm, needed)
    result = family.result(specs)
    grads = (result,) if isinstance(result, Spec) else result
    inputs = present(family.backward_inputs, grads + saved)
    return family.plan_backward(norm, inputs, family.request(needed, *details), target)


def aligned_spec(tensor: torch.Tensor) -> Spec:
    """Storage is aligned wherever it lives, so this works for tensors that have none."""
    return spec_of(tensor)._replace(aligned=tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0)
