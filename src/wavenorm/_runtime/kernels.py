"""From a plan's names and numbers to a Triton kernel and its arguments."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from wavenorm._kernels.arguments import Codec, Link, Steps, Tile
from wavenorm._kernels.channel_arguments import ChannelSteps
from wavenorm._kernels.gemm_arguments import GemmTile, Generated
from wavenorm._schedule import Launch


@functools.cache
def has_triton() -> bool:
    """Return whether Triton is installed, without importing it."""
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Return whether Triton's interpreter is switched on, as Triton itself reads the variable."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def load_kernel(name: str) -> Any:
    """Import a kernel from the module of the same name."""
    if interpreting():
        from wavenorm._runtime import interpreter

        interpreter.repair()
    return getattr(importlib.import_module(f"wavenorm._kernels.{name}"), name)


def compile_options(launch: Launch) -> dict[str, Any]:
    """Return a launch's options. Fused multiply-add is named, since Triton's default will change."""
    early = {"launch_pdl": True} if launch._link.follows else {}
    return {"num_warps": launch.num_warps, "enable_fp_fusion": True, **early, **dict(launch._options)}


def kernel_arguments(launch: Launch, tensor_named: Callable[[str], Any]) -> tuple[Any, ...]:
    """Return a launch's arguments with tensors in place of names, and constants marked as such."""
    arguments: tuple[Any, ...] = _lower(launch._all_arguments, False, tensor_named)
    return arguments


def _lower(value: Any, constant: bool, tensor_named: Callable[[str], Any]) -> Any:
    """As a recursive closure, this would be a reference cycle that keeps the tensors."""
    import triton

    if isinstance(value, Tile) and triton.__version__.startswith("3.6"):
        # Where alignment proves nothing, Triton spreads a wave along a tile's last axis, but
        # 3.6 along its first. The tile is transposed to match.
        return value._replace(axis=1 - value.axis)
    if isinstance(value, Link) and interpreting():
        # The interpreter runs one launch at a time, and has no instruction to wait with.
        return Link()
    if isinstance(value, GemmTile) and interpreting():
        return value._replace(drains=False)
    if isinstance(value, Tile | Steps | Codec | ChannelSteps | GemmTile | Link):
        return value
    if isinstance(value, Generated):
        from wavenorm._runtime.generated import device_function

        return device_function(value.source)
    if hasattr(value, "pointer"):
        value = value._replace(pointer=tensor_named(value.pointer))
    if hasattr(value, "_fields"):
        fields = value._asdict().items()
        return value._make(_lower(item, name.isupper(), tensor_named) for name, item in fields)
    if isinstance(value, tuple):
        return tuple(_lower(item, constant, tensor_named) for item in value)
    return triton.language.constexpr(value) if constant else value
