"""Runs a plan with little host time.

Triton's `kernel[grid](...)` inspects every argument to find its compiled kernel. A plan fixes all
that it looks at, so only a launch's first run goes that way, and later ones go direct.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from wavenorm._core.layout import TensorMeta, without
from wavenorm._core.schedule import Launch, Schedule, copy_of
from wavenorm._runtime import direct
from wavenorm._runtime.kernels import kernel_arguments, load_kernel
from wavenorm._runtime.together import Expected, compile_together
from wavenorm._runtime.torch_private import (
    current_device,
    current_raw_stream,
    empty_strided_cuda,
    increment_versions,
)

# Tensors by name. One that the plan does not use may be None.
Tensors = dict[str, Any]

# What `wavenorm._verify` adds. Each takes a schedule and its launchers, and returns those to run instead.
WRAPPERS: list[Callable[[Schedule, tuple[Any, ...]], tuple[Any, ...]]] = []


class _Launcher:
    """One launch of a plan. `run` is the quickest way that is known to work."""

    def __init__(self, launch: Launch, compile: Callable[[], None] | None) -> None:
        """Its first run starts with `compile`."""
        self._launch, self._compile = launch, compile
        self._compiled: Any = None
        self.run: Callable[[Tensors, int], object] = self._first

    def _ordinary(self, tensors: Tensors, _stream: int) -> Any:
        launch = self._launch
        return load_kernel(launch)[launch.grid](**kernel_arguments(launch, tensors.__getitem__))

    def _first(self, tensors: Tensors, stream: int) -> None:
        if self._compile is not None:
            self._compile()
        self._compiled = self._ordinary(tensors, stream)
        # The interpreter compiles nothing. Binding waits, because many shapes never come again.
        self.run = self._ordinary if self._compiled is None else self._second

    def _second(self, tensors: Tensors, stream: int) -> None:
        try:
            run = direct.bind(self._compiled, self._launch.grid, self._launch._arguments)
            run(tensors, stream)
        except Exception:
            # This Triton's internals differ. Any fault of another kind comes up again here.
            run = self._ordinary
            run(tensors, stream)
        self.run = run


def _allocator(meta: TensorMeta) -> Callable[[], torch.Tensor]:
    if meta.device.type == "cuda":
        return functools.partial(empty_strided_cuda, meta.shape, meta.strides, meta.dtype)
    return meta.empty


class Executable:
    """A plan, ready to run on tensors that match its inputs."""

    def __init__(
        self,
        schedule: Schedule,
        device: torch.device,
        given: Collection[str] = (),
        expected: Expected = tuple,
    ) -> None:
        """`given` names the outputs and temporaries that the caller brings. A run allocates the others.

        If its kernels must be compiled, those of the `expected` passes are compiled beside them.
        """
        buffers = schedule.buffers
        allocated = without({**buffers.outputs, **buffers.temporaries}, *given)
        self._allocations = [
            (name, _allocator(meta._replace(device=device))) for name, meta in allocated.items()
        ]
        self._copies = [(copy_of(name), name) for name in buffers.copies]
        # With no input to launch on, any output that has elements is an empty sum.
        zeros = dict.fromkeys(() if schedule.launches else buffers.outputs, 0.0)
        self._filled = [*{**zeros, **buffers.filled}.items()]
        self._updated = [*buffers.updated, *(name for name in buffers.outputs if name in given)]
        compile = functools.partial(compile_together, [schedule], expected)
        self._launchers = tuple(
            _Launcher(each, None if index else compile) for index, each in enumerate(schedule.launches)
        )
        for wrap in WRAPPERS:
            self._launchers = wrap(schedule, self._launchers)
        self._device = device.index

    def run(self, tensors: Tensors) -> Tensors:
        """Add the plan's outputs to its inputs, and return them all."""
        device = self._device
        if device is not None and device != current_device():
            with torch.cuda.device(device):
                return self.run(tensors)
        for name, allocate in self._allocations:
            tensors[name] = allocate()
        for name, source in self._copies:
            tensors[name].copy_(tensors[source])
        for name, value in self._filled:
            tensors[name].fill_(value)
        stream = 0 if device is None else current_raw_stream(device)
        for launcher in self._launchers:
            launcher.run(tensors, stream)
        if self._updated:
            increment_versions([tensors[name] for name in self._updated])
        return tensors
