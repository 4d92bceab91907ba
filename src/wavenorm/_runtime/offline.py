"""Compiles a launch for a GPU that need not be present.

Compiled and interpreted kernels cannot share a process, so TRITON_INTERPRET must be off.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from wavenorm._core.errors import ArgumentError
from wavenorm._core.schedule import Buffers, Launch
from wavenorm._core.target import Target
from wavenorm._runtime.kernels import compile_described, interpreting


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
    with _pretend(target):
        return compile_described(launch, buffers)
