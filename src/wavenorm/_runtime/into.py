"""Checks the caller's outputs and workspace, before a pass is run into them."""

import itertools
from collections.abc import Mapping

import torch

from wavenorm._errors import ArgumentError
from wavenorm._layout import VECTOR_BYTES, Spec
from wavenorm._runtime import dispatch
from wavenorm._schedule import Buffers, Schedule
from wavenorm._target import device_target


def check(
    schedule: Schedule, tensors: Mapping[str, torch.Tensor], workspace: torch.Tensor | None
) -> tuple[torch.device, dict[str, torch.Tensor]]:
    """Check everything that the launches rely on. Return their device, and their temporary tensors."""
    buffers = schedule.buffers
    specs = {**buffers.inputs, **buffers.outputs}
    if tensors.keys() != specs.keys():
        raise ArgumentError(f"tensors must have the names {sorted(specs)}, but has {sorted(tensors)}")
    if not dispatch.direct((*tensors.values(), workspace)) or any(each is None for each in tensors.values()):
        raise ArgumentError("a plan executes on plain tensors, outside any tracer, with the kernels enabled")
    device = tensors["input"].device
    if (reason := dispatch.unsupported_device(device.type)) is not None:
        raise ArgumentError(reason)
    # The interpreter can run any target's launches.
    if device.type != "cpu" and device_target(device).name != schedule.target:
        raise ArgumentError(
            f"the plan is for {schedule.target}, but {device} is {device_target(device).name}"
        )
    for name, spec in specs.items():
        _check_layout(name, tensors[name], spec, device)
    scratch = _carve(buffers, workspace, device)
    written = (*buffers.outputs, *buffers.updated)
    check_apart(
        {**tensors, **({"workspace": workspace} if scratch and workspace is not None else {})}, written
    )
    return device, scratch


def check_apart(tensors: Mapping[str, torch.Tensor], written: tuple[str, ...]) -> None:
    """Raise if the memory from a written tensor's first element to its last holds any of another's."""
    spans = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            spans[name] = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
    for first, second in itertools.combinations(spans, 2):
        overlap = spans[first][0] < spans[second][1] and spans[second][0] < spans[first][1]
        if overlap and not {first, second}.isdisjoint((*written, "workspace")):
            raise ArgumentError(f"{first} and {second} may not share memory, since one of them is written")


def _check_layout(name: str, tensor: torch.Tensor, spec: Spec, device: torch.device) -> None:
    def describe(each: Spec) -> str:
        strides = tuple(
            stride if size > 1 else 0 for size, stride in zip(each.shape, each.strides, strict=True)
        )
        layout = f", strides {strides}, {'' if each.aligned else 'not '}aligned to {VECTOR_BYTES} bytes"
        return f"{each.dtype} on {each.device} of shape {tuple(each.shape)}{layout if each.numel else ''}"

    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    given = Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, aligned)
    if tensor.is_neg() or describe(given) != describe(spec._replace(device=device)):
        raise ArgumentError(
            f"{name} must be {describe(spec._replace(device=device))}, but is {describe(given)}"
        )


def _carve(buffers: Buffers, workspace: torch.Tensor | None, device: torch.device) -> dict[str, torch.Tensor]:
    """Return the temporary tensors as views of the workspace."""
    if (needed := buffers.workspace_bytes) == 0:
        return {}
    if (
        workspace is None
        or (workspace.dtype, workspace.device, workspace.stride()) != (torch.uint8, device, (1,))
        or workspace.numel() < needed
        or workspace.data_ptr() % VECTOR_BYTES
    ):
        raise ArgumentError(
            f"workspace must be a dense 1-D uint8 tensor on {device} of at least {needed:,} elements,"
            f" aligned to {VECTOR_BYTES} bytes"
        )
    views, start = {}, 0
    for name, spec in buffers.temporaries.items():
        views[name] = (
            workspace[start : start + spec.nbytes].view(spec.dtype).as_strided(spec.shape, spec.strides)
        )
        start += spec.aligned_nbytes
    return views
