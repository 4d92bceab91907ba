"""Runs a plan with little host time.

Triton's `kernel[grid](...)` inspects every argument to find its compiled kernel. A plan fixes all
that it looks at, so only the first run goes that way. Later runs hand raw pointers and the raw
stream to the launcher of the kernel that it found.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from wavenorm._layout import Spec
from wavenorm._plan import Launch, Plan
from wavenorm._runtime.kernels import compile_options, kernel_arguments, load_kernel

# Tensors by name. One that the plan does not use may be None.
Tensors = dict[str, Any]

# Inductor's allocator, which skips the dispatcher and takes a third of `torch.empty_strided`'s time.
_EMPTY_ON_CURRENT_GPU = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_STREAM, _OPERANDS = object(), object()


class _Launcher:
    """One launch of a plan."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.run: Callable[[Tensors, int], object] = self._first

    def _ordinary(self, tensors: Tensors, _stream: int) -> tuple[Any, tuple[Any, ...]]:
        launch = self._launch
        arguments = kernel_arguments(launch, tensors.__getitem__)
        return load_kernel(launch.kernel)[launch.grid](*arguments, **compile_options(launch)), arguments

    def _first(self, tensors: Tensors, stream: int) -> None:
        compiled, arguments = self._ordinary(tensors, stream)
        try:
            self.run = self._bind(compiled, arguments)
        except (AttributeError, TypeError, ValueError):
            # The interpreter compiles nothing, and another Triton may keep its kernels otherwise.
            self.run = self._ordinary

    def _bind(self, compiled: Any, arguments: tuple[Any, ...]) -> Callable[[Tensors, int], None]:
        planned = self._launch._operands
        run, call = _raw_call(compiled, self._launch.grid, arguments[1:])
        stream_at, operands_at = call.index(_STREAM), call.index(_OPERANDS)
        slots = [(slot, operand.pointer, arguments[0][slot][1:]) for slot, operand in enumerate(planned) if operand]
        absent: list[Any] = [None] * len(planned)

        def direct(tensors: Tensors, stream: int) -> None:
            operands = absent.copy()
            for slot, name, layout in slots:
                operands[slot] = (tensors[name].data_ptr(),) + layout  # noqa: RUF005
            filled = call.copy()
            filled[stream_at] = stream
            filled[operands_at] = tuple(operands)
            try:
                run(*filled)
            except TypeError:
                # This Triton's launcher takes other arguments, and said so before it launched.
                self.run = self._ordinary
                self.run(tensors, stream)

        return direct


def _raw_call(compiled: Any, grid: tuple[int, ...], others: tuple[Any, ...]) -> tuple[Callable[..., None], list[Any]]:
    """Return a function that launches a kernel, and its arguments with two placeholders.

    The kernel's launcher is a Python wrapper that costs a tenth of a call. If all that it does is
    to put constants among the arguments, a recording of one call stands in for it.
    """
    launcher = compiled.run
    x, y, z = (*grid, 1, 1)[:3]
    call = [x, y, z, _STREAM, compiled.function, compiled.packed_metadata, None, None, None, _OPERANDS, *others]
    if getattr(launcher, "global_scratch_size", 0) or launcher.profile_scratch_size:
        return launcher, call
    recorded: list[Any] = []
    spy = copy.copy(launcher)
    spy.launch = lambda *arguments: recorded.extend(arguments)
    spy(*call)
    return (launcher.launch, recorded) if _OPERANDS in recorded else (launcher, call)


def _allocator(spec: Spec, zeroed: bool) -> Callable[[], torch.Tensor]:
    if zeroed:
        return lambda: spec.empty().zero_()
    if spec.device.type == "cuda" and _EMPTY_ON_CURRENT_GPU is not None:
        return functools.partial(_EMPTY_ON_CURRENT_GPU, spec.shape, spec.strides, spec.dtype)
    return spec.empty


class Executable:
    """A plan, ready to run on tensors that match its inputs."""

    def __init__(self, plan: Plan) -> None:
        buffers = plan._buffers
        self._copies = tuple(buffers.copies.items())
        self._allocations = tuple(
            (name, _allocator(spec, zeroed=not plan.launches))
            for name, spec in {**buffers.outputs, **buffers.scratch}.items()
        )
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
        for name, allocate in self._allocations:
            tensors[name] = allocate()
        stream = 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
        for launcher in self._launchers:
            launcher.run(tensors, stream)
        return tensors
