"""Runs a plan with little host time.

Triton's `kernel[grid](...)` inspects every argument to find its compiled kernel. A plan fixes all
that it looks at, so only the first run goes that way. Later runs hand raw pointers and the raw
stream to the launcher of the kernel that it found.
"""

from collections.abc import Callable
from typing import Any

import torch

from wavenorm._plan import Launch, Plan
from wavenorm._runtime.kernels import compile_options, kernel_arguments, load_kernel

Tensors = dict[str, torch.Tensor]


class _Launcher:
    """One launch of a plan."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._direct: Callable[[Tensors, int], None] | None = None
        self._may_bind = True

    def __call__(self, tensors: Tensors, stream: int) -> None:
        if self._direct is not None:
            try:
                return self._direct(tensors, stream)
            except TypeError:
                # This Triton's launcher takes other arguments, and said so before launching.
                self._direct = None
        launch = self._launch
        arguments = kernel_arguments(launch, tensors.__getitem__)
        compiled = load_kernel(launch.kernel)[launch.grid](*arguments, **compile_options(launch))
        if self._may_bind:
            self._may_bind = False
            self._direct = _bind(compiled, launch, arguments)
        return None


def _bind(compiled: Any, launch: Launch, arguments: tuple[Any, ...]) -> Callable[[Tensors, int], None] | None:
    """Return a direct launch of a compiled kernel, or None if it does not look like one."""
    try:
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    except AttributeError:
        return None
    x, y, z = (*launch.grid, 1, 1)[:3]
    operands, *others = arguments
    slots = [
        (slot, planned.pointer, operands[slot][1:])
        for slot, planned in enumerate(launch._operands)
        if planned is not None
    ]
    absent: list[Any] = [None] * len(operands)

    def direct(tensors: Tensors, stream: int) -> None:
        operands = absent.copy()
        for slot, name, layout in slots:
            operands[slot] = (tensors[name].data_ptr(), *layout)
        run(x, y, z, stream, function, metadata, None, None, None, tuple(operands), *others)

    return direct


class Executable:
    """A plan, ready to run on tensors that match its inputs."""

    def __init__(self, plan: Plan) -> None:
        buffers = plan._buffers
        self._copies = tuple(buffers.copies.items())
        self._allocations = tuple({**buffers.outputs, **buffers.scratch}.items())
        self._launchers = tuple(map(_Launcher, plan.launches))
        self._device = buffers.inputs["input"].device.index

    def __call__(self, tensors: Tensors) -> Tensors:
        """Add the plan's outputs to its inputs. With nothing to launch, they are empty sums."""
        device = self._device
        if device is not None and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(tensors)
        for name, spec in self._copies:
            tensors[name] = spec.empty().copy_(tensors[name])
        for name, spec in self._allocations:
            tensors[name] = spec.empty() if self._launchers else spec.empty().zero_()
        stream = 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
        for launcher in self._launchers:
            launcher(tensors, stream)
        return tensors
