"""Plans for the present device, made once for each set of shapes and kept ready to run."""

from collections.abc import Callable, Collection, Iterable

import torch

from wavenorm._core.layout import Signature, TensorMeta, from_signatures, without
from wavenorm._core.schedule import Pass, Schedule
from wavenorm._core.target import device_target
from wavenorm._dispatch import buffers, modes
from wavenorm._dispatch.family import Family, Norm, Tensors, Wanted
from wavenorm._runtime.cache import plan_cache
from wavenorm._runtime.launch import Executable
from wavenorm._runtime.together import Expected

_NO_BACKWARD = "it needs gradients, and its kernel has no backward pass"
_INTEGERS = (torch.int32, torch.int64)


def dtype_refusal(norm: Norm, tensors: Iterable[torch.Tensor | TensorMeta]) -> str | None:
    """Return why no kernel takes the dtypes that a norm and its tensors have, or None."""
    # The checks let integers through only as counters, indices and quantized values.
    dtypes = [each.dtype for each in tensors if each.dtype.itemsize > 1 and each.dtype not in _INTEGERS]
    return modes.unsupported_dtype(dtypes + [field for field in norm if isinstance(field, torch.dtype)])


def gradient_refusal(family: Family, norm: Norm, tensors: Tensors) -> str | None:
    """Return why no kernel gives the gradients that a call needs, or None."""
    trains = torch.is_grad_enabled() and family.differentiable(norm)
    for name in (name for name, tensor in tensors.items() if trains and tensor.requires_grad):
        if family.plan_backward is None:
            return _NO_BACKWARD
        if name in family.constants:
            return f"{name} requires a gradient, which no kernel computes"
    return None


def refusal(norm: Norm, tensors: Iterable[torch.Tensor | TensorMeta], device: torch.device) -> str | None:
    """Return why no kernel runs a norm on this device, whatever its shape, or None."""
    return dtype_refusal(norm, tensors) or modes.unsupported_device(device.type)


@plan_cache
def forward(family: Family, norm: Norm, statistics: bool, *described: Signature) -> Executable | str:
    """Return a forward pass, or why there is none."""
    tensors = from_signatures(described)
    return ready(family.forward_pass(norm, tensors, statistics), tensors)


@plan_cache
def training(family: Family, norm: Norm, wanted: Wanted, *described: Signature) -> Executable | str:
    """Return a forward pass that stores its statistics, and compiles beside the likely backward pass."""
    tensors = from_signatures(described)
    source = family.forward_pass(norm, tensors, True)

    def expected() -> list[Schedule]:
        return [family.backward_after(source, wanted).schedule(device_target(source.first.device))]

    return ready(source, tensors, expected)


@plan_cache
def backward(family: Family, norm: Norm, wanted: Wanted, *described: Signature) -> Executable | str:
    """Return a backward pass, or why there is none."""
    tensors = from_signatures(described)
    return (
        ready(family.backward_pass(norm, tensors, wanted), tensors) if family.plan_backward else _NO_BACKWARD
    )


@plan_cache
def buffer_check(family: Family, norm: Norm, *described: Signature) -> Callable[[Tensors], None]:
    """Check the dtypes of a call's buffers, and return the check of their addresses that each call needs."""
    tensors = from_signatures(described)
    given = without(tensors, *(inputs := family.inputs(tensors)))
    buffers.check_dtypes(family.forward_outputs(norm, inputs), given)
    return buffers.overlap_check(tensors, given, family.aliases)


def ready(source: Pass, given: Collection[str] = (), expected: Expected = tuple) -> Executable | str:
    """Plan a pass with no cache, or say why there is none. The caller brings any outputs that are `given`."""
    device, tensors = source.first.device, [*source.inputs.values(), *source.outputs.values()]
    if (reason := refusal(source.norm, tensors, device)) is not None:
        return reason
    if any(meta.lazy and meta.numel for meta in tensors):
        # A norm's call goes on to the operator, for which the dispatcher writes such values out.
        return "a tensor's values are not in its memory"
    schedule = source.schedule(device_target(device))
    return schedule.reason or Executable(schedule, device, given, expected)
