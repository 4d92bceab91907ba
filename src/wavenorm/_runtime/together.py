"""Compiles kernels side by side, which shortens a first call."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from wavenorm._core.schedule import Schedule
from wavenorm._runtime.direct import flat_source
from wavenorm._runtime.kernels import compile_described, interpreting

# Gives the passes that are likely to run soon.
Expected = Callable[[], Iterable[Schedule]]


def compile_together(schedules: Iterable[Schedule], expected: Expected = tuple) -> None:
    """Compile the launches that Triton has not seen, for the current GPU. If any, those `expected` too."""
    if interpreting():
        return
    # No thread can start once the main one has ended. Then, as after any fault, each launch compiles its own.
    with contextlib.suppress(Exception), contextlib.ExitStack() as after, _Pool(after) as pool:
        # Triton refuses to nest its mode, and 3.6 leaves that on after an error.
        contextvars.Context().run(_compile, pool, schedules, expected)


class _Pool(ThreadPoolExecutor):
    """Threads that leave Triton's caches and Python's filters for warnings as they would be without them."""

    def __init__(self, after: contextlib.ExitStack) -> None:
        import triton

        super().__init__()
        # Its code generator changes the filters, and its threads would keep each other's changes.
        self._after, self._saves_filters = after, triton.__version__.startswith("3.6")

    def submit(self, fn: Callable[..., Any], /, *args: Any) -> Future[Any]:  # type: ignore[override]
        # Saving them makes Python show its warnings again, so it waits until there is something to compile.
        if self._saves_filters:
            self._saves_filters = False
            self._after.enter_context(warnings.catch_warnings())
        return super().submit(_or_none, fn, *args)


def _or_none(function: Callable[..., Any], *args: Any) -> Any:
    """Triton 3.7 would keep a compile's error for good. None makes the launch compile, and raise, itself."""
    with contextlib.suppress(Exception):
        return function(*args)
    return None


def _compile(pool: Executor, schedules: Iterable[Schedule], expected: Expected) -> None:
    from triton import AsyncCompileMode

    with AsyncCompileMode(pool):
        if started := _start(schedules):
            started += _start(expected())
        for future in dict.fromkeys(started):
            # Triton 3.6 runs a C compiler for each launcher, and keeps the result on disk.
            for flat in (False, True):
                pool.submit(_build_launcher, future.result(), flat)


def _start(schedules: Iterable[Schedule]) -> list[Any]:
    from triton import FutureKernel

    found = (compile_described(launch, each.buffers) for each in schedules for launch in each.launches)
    return [each for each in found if isinstance(each, FutureKernel)]


def _build_launcher(compiled: Any, flat: bool) -> None:
    from triton.runtime import driver

    driver.active.launcher_cls(flat_source(compiled) if flat else compiled.src, compiled.metadata)
