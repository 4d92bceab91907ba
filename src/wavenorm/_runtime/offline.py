"""Compiles a launch for a GPU that need not be present.

Compiled and interpreted kernels cannot share a process, so TRITON_INTERPRET must be off.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from wavenorm._errors import ArgumentError
from wavenorm._layout import VECTOR_BYTES, Spec
from wavenorm._runtime.kernels import compile_options, interpreting, kernel_arguments, load_kernel
from wavenorm._schedule import Buffers, Launch
from wavenorm._target import Target


class _Pointer:
    """As much of a tensor as Triton looks at to specialize a kernel."""

    def __init__(self, spec: Spec) -> None:
        self.dtype = spec.dtype
        self._spec = spec

    def data_ptr(self) -> int:
        return VECTOR_BYTES if self._spec.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return self._spec.span


class _AbsentDriver:
    """As much of a driver as Triton needs to compile. Its kernel cache is keyed by the device."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_device(self) -> str:
        return self._target.name

    def get_current_stream(self, _device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        target = self._target
        arch = target.name if target.backend == "hip" else int(target.name.removeprefix("sm_"))
        return GPUTarget(target.backend, arch, target.wave)


@contextlib.contextmanager
def _pretend(target: Target) -> Iterator[None]:
    driver = triton.runtime.driver
    previous = driver._active
    driver.set_active(_AbsentDriver(target))
    try:
        yield
    finally:
        driver.set_active(previous)


def compile_launch(launch: Launch, buffers: Buffers, target: Target) -> Any:
    """Compile one launch, specialized as it would be on real tensors."""
    if interpreting():
        raise ArgumentError("TRITON_INTERPRET is set, and the interpreter compiles nothing")
    arguments = kernel_arguments(launch, lambda name: _Pointer(buffers.spec(name)))
    with _pretend(target):
        kernel = load_kernel(launch.kernel)
        return kernel.run(*arguments, grid=launch.grid, warmup=True, **compile_options(launch))
