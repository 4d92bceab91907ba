"""Repairs to Triton's interpreter, so that it computes what a GPU does.

As shipped it truncates where a GPU rounds to bfloat16, does bfloat16 arithmetic on the bit
patterns, and misrounds fp8. Here those casts go through torch, and so match it bit for bit.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# Formats that NumPy lacks. The interpreter holds them as unsigned integers.
_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
}


def _decode(handle: Any) -> Any:
    """Return a handle's values as an array of a dtype that NumPy can compute with."""
    dtype = _AS_BITS.get(handle.dtype.scalar.name)
    if dtype is None:
        return handle.data
    bits = np.array(handle.data).view(f"int{8 * dtype.itemsize}")
    return torch.from_numpy(bits).view(dtype).float().numpy()


def _encode(values: Any, element: Any) -> Any:
    """Return a handle that holds `values`, rounded to the nearest `element`."""
    dtype = _AS_BITS.get(element.name)
    storage = interpreter._get_np_dtype(element)
    if dtype is None:
        return interpreter.TensorHandle(values.astype(storage), element)
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).to(dtype)
    bits = rounded.view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return interpreter.TensorHandle(bits.numpy().view(storage), element)


def _repair_numerics() -> None:
    builder = interpreter.InterpreterBuilder
    shipped_conversion, shipped_binary_op = builder.create_fp_to_fp, builder.binary_op

    def cast(_: Any, source: Any, target: Any) -> Any:
        return _encode(_decode(source), target.scalar)

    def convert(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return shipped_conversion(self, source, target, rounding)
        return cast(self, source, target)

    def binary_op(self: Any, left: Any, right: Any, op: Callable[..., Any]) -> Any:
        if left.dtype.scalar.name not in _AS_BITS:
            handle = shipped_binary_op(self, left, right, op)
            # A comparison is given its operands' type, which Triton 3.9 then refuses as a mask.
            return interpreter.TensorHandle(handle.data, tl.int1) if handle.data.dtype == np.bool_ else handle
        result = op(_decode(left), _decode(right))
        return _encode(result, tl.int1 if result.dtype == np.bool_ else left.dtype.scalar)

    def dot(_: Any, left: Any, right: Any, total: Any, precision: Any, _imprecise: Any) -> Any:
        operands = [_decode(each).astype(total.data.dtype) for each in (left, right)]
        if precision == interpreter._ir.INPUT_PRECISION.TF32:
            # The instruction ignores the last 13 bits.
            operands = [(each.view(np.int32) & -(2**13)).view(each.dtype) for each in operands]
        return interpreter.TensorHandle(np.matmul(*operands) + total.data, total.dtype.scalar)

    builder.create_dot = dot
    builder.cast_impl = cast
    builder.create_fp_to_fp = convert
    builder.binary_op = binary_op
    builder.get_bf16 = lambda _, value: _encode(np.array([value]), tl.bfloat16)


def _repair_sums() -> None:
    """Sum as a tree, as a GPU does. NumPy does so only along an array's dense axis."""

    def tree_sum(self: Any, input: Any) -> Any:
        values = input.handle.data
        if self.axis is not None:
            values = np.moveaxis(np.ascontiguousarray(np.moveaxis(values, self.axis, -1)), -1, self.axis)
        return self.to_tensor(np.sum(values, axis=self.axis, keepdims=self.keep_dims), input.dtype)

    interpreter.ReduceOps.sum = tree_sum


def _repair_loop_bounds() -> None:
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    shipped = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        shipped(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _repair_constants() -> None:
    """Leave `constant * tensor` to the tensor, as the compiler does. The product is no constant."""

    def yielding(shipped: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda self, other: NotImplemented if isinstance(other, tl.tensor) else shipped(self, other)

    for name in ("__add__", "__sub__", "__mul__", "__truediv__"):
        setattr(tl.constexpr, name, yielding(getattr(tl.constexpr, name)))


def _repair_fnuz() -> None:
    """Before Triton 3.8, the interpreter has gfx942's fp8 type but cannot convert to it."""
    shipped = interpreter._patch_lang_core

    def patch_core(language: Any, scope: Any) -> None:
        shipped(language, scope)
        to_ir = language.dtype.to_ir
        scope.set_attr(
            language.dtype, "to_ir", lambda self, builder: self if self.is_fp8e4b8() else to_ir(self, builder)
        )

    interpreter._patch_lang_core = patch_core


def _skip_waits() -> None:
    """It runs one program at a time, and has no instruction to wait with."""
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None


def _stand_in_for_assembly() -> None:
    """It runs none. All of wavenorm's waits or prefetches, but for one multiply-add of bytes."""

    def assembly(_self: Any, text: str, _constraints: str, operands: Any, *_: Any) -> Any:
        result = None
        if "dp2a" in text:
            byte, factor, term = (each.data for each in operands)
            result = interpreter.TensorHandle(byte * factor + term, tl.uint32)
        return types.SimpleNamespace(get_result=lambda _index: result)

    interpreter.InterpreterBuilder.create_inline_asm = assembly


def _patch_language_once_per_launch() -> None:
    """Every call of a device function patches `tl` anew, which takes most of a kernel's time."""
    shipped_patch, shipped_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def patch_language(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return shipped_patch(function)

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        # Masked lanes may divide by zero or overflow, as they do on a GPU.
        with np.errstate(all="ignore"):
            return shipped_launch(self, *args, **kwargs)

    interpreter._patch_lang = patch_language
    interpreter.GridExecutor.__call__ = launch


def _remember_types() -> None:
    """Every operation describes its result's type from scratch, which takes half of what time is left."""
    core, numpy_dtype = tl.core, interpreter._get_np_dtype
    new_block, new_tensor = core.block_type.__init__, core.tensor.__init__
    blocks: dict[object, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    dtypes: dict[str, Any] = {}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def remembered_dtype(type: Any) -> Any:
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor
    interpreter._get_np_dtype = remembered_dtype


@functools.cache
def repair() -> None:
    """Patch the interpreter, once for the process."""
    _repair_numerics()
    _repair_sums()
    _repair_loop_bounds()
    _repair_constants()
    _repair_fnuz()
    _skip_waits()
    _stand_in_for_assembly()
    _patch_language_once_per_launch()
    _remember_types()
    # Every integer sum is otherwise done again in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
