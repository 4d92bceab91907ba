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
    """Triton's threads would leave each other's filters for warnings in place, so `after` restores them."""

    def __init__(self, after: contextlib.ExitStack) -> None:
        super().__init__()
        self._after, self._started = after, False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # That makes Python show its warnings again, so it waits until there is something to compile.
        if not self._started:
            self._started = True
            self._after.enter_context(warnings.catch_warnings())
        return super().submit(fn, *args, **kwargs)


def _compile(pool: Executor, schedules: Iterable[Schedule], expected: Expected) -> None:
    from triton import AsyncCompileMode

    with AsyncCompileMode(pool):
        started = _start(schedules)
        for future in dict.fromkeys(started and started + _start(expected())):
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
