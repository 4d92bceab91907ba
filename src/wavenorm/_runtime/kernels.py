"""From a plan's names and numbers to a Triton kernel and its arguments."""

import ast
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from wavenorm._core.layout import VECTOR_BYTES, TensorMeta
from wavenorm._core.schedule import Buffers, Launch
from wavenorm._kernels.arguments import Generated, Tile


@functools.cache
def has_triton() -> bool:
    """Return whether Triton is installed, without importing it."""
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Return whether Triton's interpreter is switched on, as Triton itself reads the variable."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def load_kernel(launch: Launch) -> Any:
    """Import a launch's kernel."""
    if interpreting():
        from wavenorm._runtime import interpreter

        interpreter.repair()
    kernel = getattr(importlib.import_module(launch._module), launch.kernel)
    _hash_callees_first(kernel)
    return kernel


def _hash_callees_first(function: Any) -> None:
    """Give a device function the same key in Triton's disk cache in every process.

    Triton 3.6 and 3.7 hash a callee's constants only if they have hashed that callee before. The key would
    otherwise depend on which kernel a process runs first.
    """
    from triton import JITFunction

    if isinstance(function, JITFunction) and function.hash is None:
        for node in ast.walk(function.parse()):
            if isinstance(node, ast.Name):
                _hash_callees_first(function.__globals__.get(node.id))
        function.cache_key  # noqa: B018


def kernel_arguments(launch: Launch, tensor_named: Callable[[str], Any]) -> dict[str, Any]:
    """Return the keywords that Triton takes for a launch: its arguments, and the compiler's options."""
    arguments = {
        name: _constant(value) if name.isupper() else _lower(value, False, tensor_named)
        for name, value in launch._arguments.items()
    }
    # Fused multiply-add is named, since Triton's default will change.
    return {**arguments, "num_warps": launch.num_warps, "enable_fp_fusion": True, **launch._options}


def compile_described(launch: Launch, buffers: Buffers) -> Any:
    """Compile a launch for the active driver, specialized as it would be on real tensors."""
    arguments = kernel_arguments(launch, lambda name: _Pointer(buffers.meta(name)))
    return load_kernel(launch).run(**arguments, grid=launch.grid, warmup=True)


class _Pointer:
    """As much of a tensor as Triton looks at to specialize a kernel."""

    def __init__(self, meta: TensorMeta) -> None:
        self.dtype = meta.dtype
        self._meta = meta

    def data_ptr(self) -> int:
        return VECTOR_BYTES if self._meta.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return self._meta.span


def _constant(value: Any) -> Any:
    import triton

    from wavenorm._runtime.generated import device_function

    if isinstance(value, Tile) and triton.__version__.startswith("3.6"):
        # Where alignment proves nothing, Triton spreads a wave along a tile's last axis, but
        # 3.6 along its first. The tile is transposed to match.
        return value._replace(axis=1 - value.axis)
    return device_function(value.source) if isinstance(value, Generated) else value


def _lower(value: Any, constant: bool, tensor_named: Callable[[str], Any]) -> Any:
    """Put tensors in the place of names, and mark constants. A recursive closure would keep the tensors."""
    import triton

    if hasattr(value, "pointer"):
        value = value._replace(pointer=tensor_named(value.pointer))
    if hasattr(value, "_fields"):
        fields = value._asdict().items()
        return value._make(_lower(item, name.isupper(), tensor_named) for name, item in fields)
    if isinstance(value, tuple):
        return tuple(_lower(item, constant, tensor_named) for item in value)
    return triton.language.constexpr(value) if constant else value
