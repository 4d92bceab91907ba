"""Plans for the present device, made once for each set of shapes and kept ready to run."""

from collections.abc import Iterable, Sequence

import torch

from wavenorm._layout import Signature, Spec
from wavenorm._plan import Plan
from wavenorm._routing.caches import plan_cache
from wavenorm._routing.family import Family, Norm, Request, Specs, TrainableFamily, present
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable
from wavenorm._target import device_target

NO_BACKWARD = "it needs gradients, and its kernel has no backward pass"
_INTEGERS = (torch.int32, torch.int64)


def dtype_refusal(norm: Norm, tensors: Iterable[torch.Tensor | Spec | None]) -> str | None:
    """Return why no kernel takes the dtypes that a norm and its tensors have, or None."""
    # The checks let integers through only as counters, indices and codes.
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    dtypes = [dtype for dtype in dtypes if dtype.itemsize > 1 and dtype not in _INTEGERS]
    return dispatch.unsupported_dtype(dtypes + [field for field in norm if isinstance(field, torch.dtype)])


def gradient_refusal(family: Family, tensors: Iterable[torch.Tensor | None]) -> str | None:
    """Return why no kernel gives the gradients that a call needs, or None."""
    if family.trains or not family.differentiable or not torch.is_grad_enabled():
        return None
    return NO_BACKWARD if any(tensor is not None and tensor.requires_grad for tensor in tensors) else None


def refusal(norm: Norm, tensors: Iterable[torch.Tensor | Spec | None], device: torch.device) -> str | None:
    """Return why no kernel runs a norm on this device, whatever its shape, or None."""
    return dtype_refusal(norm, tensors) or dispatch.unsupported_device(device.type)


@plan_cache
def forward(family: Family, norm: Norm, statistics: bool, *signatures: Signature) -> Executable | str:
    """Return the forward pass for tensors in the order of `family.inputs`, or why there is none."""
    inputs = specs_by_name(family.inputs._fields, signatures)
    return _checked_refusal(family, norm, inputs) or ready(
        family.plan_forward(norm, inputs, statistics, device_target(inputs["input"].device))
    )


@plan_cache
def backward(
    family: TrainableFamily, norm: Norm, request: Request, *signatures: Signature
) -> Executable | str:
    """Return the backward pass for tensors in the order of `backward_inputs`, or why there is none."""
    inputs = specs_by_name(family.backward_inputs, signatures)
    return _checked_refusal(family, norm, inputs) or ready(
        family.plan_backward(norm, inputs, request, device_target(inputs["input"].device))
    )


def specs_by_name(names: Sequence[str], signatures: Sequence[Signature]) -> dict[str, Spec]:
    """Describe the tensors that are present."""
    return {name: Spec(*fields) for name, fields in present(names, signatures).items()}


def _checked_refusal(family: Family, norm: Norm, inputs: Specs) -> str | None:
    family.check_against(norm, inputs)
    # Such a call goes on to the op, for which the dispatcher writes any lazy values out.
    return refusal(norm, inputs.values(), inputs["input"].device) or memory_refusal(inputs)


def memory_refusal(specs: Specs) -> str | None:
    """Return why raw pointers would not give these tensors' values, or None."""
    lazy = any(spec.lazy and spec.numel for spec in specs.values())
    return "a tensor's values are not in its memory" if lazy else None


def ready(plan: Plan) -> Executable | str:
    """Return a plan ready to run, or its refusal."""
    return plan.reason or Executable(plan)
