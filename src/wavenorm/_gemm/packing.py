"""A `Quantized` as a GEMM's operand: bytes that the kernel decodes, and scales that it spreads along K."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavenorm._core.checks import FLOATS, check_tensor
from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import TensorMeta, dense, dtype_name
from wavenorm._rownorm.quant import reference
from wavenorm._rownorm.quant.buffers import group_count, padded
from wavenorm._rownorm.quant.formats import BYTE_SCALES, ELEMENTS, TILED, stored_dtype
from wavenorm._rownorm.quant.quantized import Quantized, element_of


class Packing(NamedTuple):
    """How an operand is stored. Dtypes go by name, and stored graphs hold these fields."""

    element: str
    # Whether the last byte of a row has an unused half.
    odd: bool
    group_size: int | None
    scale_dtype: str
    scale_layout: str
    # A `tensor_scale` that is a number.
    factor: float | None

    def width(self, data: Tensor | TensorMeta) -> int:
        """Return the values in a row."""
        return data.shape[-1] * (8 // ELEMENTS[self.element].bits) - int(self.odd)


def scales_whole_rows(quantized: Quantized) -> bool:
    """Return whether its scales are plain floats that an epilogue can apply."""
    is_float = getattr(quantized.scale, "itemsize", 0) > 1
    return quantized._layout[0] is None and is_float and quantized.tensor_scale is None


def row_scales(quantized: Quantized) -> Tensor:
    """Return such scales, with one for each row."""
    return _per_row(quantized.scale, quantized) if quantized._layout[1] == "tensor" else quantized.scale


def split(name: str, quantized: Quantized) -> tuple[dict[str, Any], Packing]:
    """Return an operand's tensors, as `name`, its `_groups` for the prologue and its `_scale` for after."""
    data, scale, outer = quantized.data, quantized.scale, quantized.tensor_scale
    element = element_of(name, quantized)
    if scale.dtype == torch.uint8:
        raise ArgumentError(
            f"{name}.scale is torch.uint8; view it as the dtype of the scales that it replaces"
        )
    tensors = {name: data if element == "int8" else data.view(torch.uint8)}
    if scales_whole_rows(quantized):
        tensors[f"{name}_scale"] = row_scales(quantized)
    else:
        tensors[f"{name}_groups"] = scale.view(torch.uint8) if scale.dtype.itemsize == 1 else scale
    if isinstance(outer, Tensor):
        if outer.numel() != 1:
            raise ArgumentError(f"{name}.tensor_scale must have one element, but has {outer.numel()}")
        tensors[f"{name}_scale"], outer = _per_row(outer.reshape(()), quantized), None
    group_size, layout, odd = quantized._layout[:3]
    return tensors, Packing(element, odd, group_size, dtype_name(scale.dtype), layout, outer)


def _per_row(scale: Tensor, quantized: Quantized) -> Tensor:
    if scale.numel() != 1:
        raise ArgumentError(
            f"a scale for the whole tensor must have one element, but has {tuple(scale.shape)}"
        )
    return scale.expand(*quantized.data.shape[:-1], 1)


def check(name: str, packing: Packing, tensors: Any) -> None:
    """Raise unless an operand's bytes and its groups' scales go together."""
    data, scale, device = tensors[name], tensors.get(f"{name}_groups"), tensors["input"].device
    check_tensor(name, data, device, (torch.int8, torch.uint8))
    if scale is None:
        return
    check_tensor(f"{name}.scale", scale, device, (torch.uint8,) if _in_bytes(packing) else FLOATS[:3])
    *leading, _ = data.shape
    shape = *leading, group_count(packing.width(data), packing.group_size)
    if packing.scale_layout in TILED:
        shape = padded(math.prod(leading), shape[-1], packing.scale_layout)
    elif packing.scale_layout == "tensor":
        shape = (1,) * len(shape)
    if tuple(scale.shape) != shape:
        raise ArgumentError(
            f"{name}.scale must have the shape {shape} for a group_size of {packing.group_size}, "
            f"but has {tuple(scale.shape)}"
        )


def _in_bytes(packing: Packing) -> bool:
    return packing.scale_dtype in BYTE_SCALES


def encodings(name: str, packing: Packing) -> dict[str, str]:
    """Name the format of each of an operand's tensors that the kernel gets as plain bytes."""
    found = {} if packing.element == "int8" else {name: packing.element}
    return found | ({f"{name}_groups": packing.scale_dtype} if _in_bytes(packing) else {})


def spread(scale: TensorMeta, data: TensorMeta, packing: Packing) -> tuple[TensorMeta, int]:
    """Describe a view of scales that has one for each value, and say how many of its axes walk K."""
    size, along_k = packing.group_size or max(packing.width(data), 1), 1
    shape, strides = scale.shape, scale.strides
    if packing.scale_layout == "tensor":
        shape, strides = (*data.shape[:-1], 1), (0,) * len(shape)
    elif (layout := TILED.get(packing.scale_layout)) is not None:
        if scale.numel and strides != (shape[1], 1):
            raise ArgumentError(
                f"{packing.scale_layout} scales must be contiguous, but have strides {strides}"
            )
        shape, along_k = (
            tuple(reference.tile_axes(shape[0], shape[1], packing.scale_layout)),
            1 + len(layout.group_axes),
        )
        strides = dense(shape, scale.dtype, scale.device, layout.order).strides
    return scale._replace(shape=(*shape, size), strides=(*strides, 0)), along_k + 1


def decoded(name: str, packing: Packing, tensors: Any) -> dict[str, Tensor]:
    """Return an operand's values, and any scales with one for each value, in float32."""
    data = tensors[name].view(stored_dtype(packing.element))
    found = {name: reference.decode(data)[..., : packing.width(data)]}
    if (scale := tensors.get(f"{name}_groups")) is not None:
        scale = scale.view(getattr(torch, packing.scale_dtype)) if _in_bytes(packing) else scale
        each = reference.per_value(scale, found[name].shape, packing.group_size, packing.scale_layout)
        found[f"{name}_groups"] = each.expand_as(found[name])
    return found
