"""What a quantizing call returns."""

import dataclasses
import json
from typing import Any

import torch

from wavenorm._core.errors import ArgumentError
from wavenorm._rownorm.quant import reference
from wavenorm._rownorm.quant.buffers import group_count
from wavenorm._rownorm.quant.formats import ELEMENTS, TILED, element_name
from wavenorm._runtime.torch_private import pytree

_TENSORS = ("data", "scale", "residual", "output", "tensor_scale")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Quantized values and their scales. None of its tensors has a gradient.

    Attributes:
        data: The quantized values, contiguous. fp4 and int4 have two in a byte, the first in the low half,
            and int4 has the dtype uint8.
        scale: The scales, of shape (..., groups in a row), or in padded tiles if their layout has those.
        residual: The sum that was normalized, if there was a residual and it was kept.
        output: The norm's result before smoothing, if it was kept.
        tensor_scale: The `Quant`'s own, which multiplies every scale.
    """

    data: torch.Tensor
    scale: torch.Tensor
    residual: torch.Tensor | None
    output: torch.Tensor | None
    # (group_size, scale_layout, whether the last byte has an unused half), and then "int4" if it is that.
    _layout: tuple[Any, ...] = dataclasses.field(repr=False)
    tensor_scale: torch.Tensor | float | None = None

    def dequantize(self) -> torch.Tensor:
        """Return the quantized values times their scales, in float32. Any smoothing stays in them."""
        group_size, layout, odd = self._layout[:3]
        element = element_of("Quantized", self)
        width = self.data.shape[-1] * (8 // ELEMENTS[element].bits) - int(odd)
        groups = group_count(width, group_size)
        if group_size is not None and layout not in TILED and self.scale.shape[-1:] != (groups,):
            raise ArgumentError(
                f"Quantized.scale must have {groups} columns for a group_size of {group_size}, "
                f"but has the shape {tuple(self.scale.shape)}"
            )
        values = reference.dequantized(self.data, self.scale, width, group_size, layout)
        outer = self.tensor_scale
        return values if outer is None else values * (outer.reshape(()) if torch.is_tensor(outer) else outer)


def element_of(name: str, value: Quantized) -> str:
    """Return the format of its values, or raise if the tensors that were put into it cannot tell."""
    for field in _TENSORS[:2]:
        if not isinstance(tensor := getattr(value, field), torch.Tensor):
            raise TypeError(f"{name}.{field} must be a tensor, but got {type(tensor).__name__}")
    if (element := element_name(value.data.dtype)) not in ELEMENTS:
        raise ArgumentError(f"{name}.data must have a quantized dtype, but is {value.data.dtype}")
    if (element == "int4") != (value._layout[3:] == ("int4",)):
        raise ArgumentError(
            f"{name}.data is {value.data.dtype}, but int4 and no other format has the dtype uint8; "
            "view it as the dtype of the data that it replaces"
        )
    return element


def _children(value: Quantized) -> tuple[str, ...]:
    """Stored programs have four, so the fifth is there only when it is set."""
    return _TENSORS[: 4 + (value.tensor_scale is not None)]


def _flatten_with_keys(value: Quantized) -> tuple[list[tuple[Any, Any]], Any]:
    return [(pytree.GetAttrKey(name), getattr(value, name)) for name in _children(value)], value._layout


pytree.register_pytree_node(
    Quantized,
    lambda value: ([getattr(value, name) for name in _children(value)], value._layout),
    lambda tensors, layout: Quantized(**dict(zip(_TENSORS, tensors, strict=False)), _layout=layout),
    serialized_type_name="wavenorm.Quantized",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(json.loads(text)),
    flatten_with_keys_fn=_flatten_with_keys,
)
