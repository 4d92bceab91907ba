"""The formats of quantized values and of scales, and `Quant`, which chooses among them."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import torch

from wavenorm._core.checks import is_integer, real
from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import dtype_name
from wavenorm._core.target import device_target, named_target


class Element(NamedTuple):
    """The type of a quantized value. All but the integers are small floats with a sign bit on top."""

    largest: float
    bits: int = 8
    mantissa: int = 0
    exponent_bias: int = 0
    # What NaN becomes. A format that has none takes zero.
    nan: int = 0

    @property
    def precision(self) -> int:
        """The significant bits of the largest value."""
        return self.mantissa + 1 if self.mantissa else self.bits - 1

    def spacing(self, value: float) -> float:
        """Return the distance between neighbours near a value of one or more."""
        return 2.0 ** (int(value).bit_length() - 1 - self.mantissa) if self.mantissa else 1.0


class TiledLayout(NamedTuple):
    """Scales padded with a byte to multiples of some rows and groups, split into axes, and permuted."""

    padded_to: tuple[int, int]
    padding: int
    row_axes: tuple[int, ...]
    group_axes: tuple[int, ...]
    order: tuple[int, ...]


ELEMENTS = {
    "int8": Element(127.0),
    "float8_e4m3fn": Element(448.0, 8, 3, 7, 0x7F),
    "float8_e4m3fnuz": Element(240.0, 8, 3, 8, 0x80),
    "float8_e5m2": Element(57344.0, 8, 2, 15, 0x7F),
    "float4_e2m1fn_x2": Element(6.0, 4, 1, 1),
    "int4": Element(7.0, 4),
}
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
# This spreads values over all of int8's 256 codes, as torchao does. The largest positive one saturates.
FULL_RANGE = ("int8", 127.5)
POWER_OF_TWO = "float8_e8m0fnu"
# NVFP4's scales, whose range is so short that a scale for the whole tensor stands above them.
TWO_LEVEL = "float8_e4m3fn"
BYTE_SCALES = (POWER_OF_TWO, TWO_LEVEL)
SCALES = ("float32", "bfloat16", "float16", *BYTE_SCALES)
ROUNDINGS = ("ceil", "floor", "even")
TILED = {
    "blocked": TiledLayout((128, 4), 0, (4, 32), (4,), (0, 3, 2, 1, 4)),
    "swizzled": TiledLayout((32, 8), 0, (2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
    "shuffled": TiledLayout((256, 8), 127, (2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
}
_FLOAT32 = torch.finfo(torch.float32)
_PUBLIC_LAYOUTS = ("row", "column", "column_aligned", "blocked", "swizzled")
# Only AITER's entry points offer "shuffled". "tensor" is the one scale that `group_size="tensor"` asks for.
_LAYOUTS = (*_PUBLIC_LAYOUTS, "shuffled", "tensor")


class Format(NamedTuple):
    """How to quantize. Once it is checked, dtypes go by name. Stored graphs hold these fields."""

    dtype: str
    # None makes the whole row one group.
    group_size: int | None
    scale_dtype: str
    scale_layout: str
    # One that is a tensor is an operand. With two-level scales, either is the scale of the whole tensor.
    static_scale: float | None
    amax_limit: float | None
    qmax: float
    scale_rounding: str = "ceil"
    # How many rows each unit of the operand `num_rows` stands for.
    num_rows_factor: int = 1

    def is_dynamic(self, tensors: Collection[str]) -> bool:
        """Return whether the scales follow from the values, in a call with these operands."""
        return self.scale_dtype == TWO_LEVEL or (self.static_scale is None and "static_scale" not in tensors)


@dataclasses.dataclass(frozen=True)
class Quant:
    """How to quantize the last axis: `data = saturate(round(value / scale))`, with `scale = amax / qmax`.

    Attributes:
        dtype: Of the values: int8, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float4_e2m1fn_x2 or int4.
        group_size: The values that share a scale. By default the whole row does, and with "tensor" all do.
        scale_dtype: float32, bfloat16, float16, float8_e4m3fn, or float8_e8m0fnu for powers of two.
        scale_layout: "row" or "column" major, "column_aligned" for DeepGEMM, or the tiles of MX GEMMs:
            "blocked" for NVIDIA's, and "swizzled" for gfx950's.
        static_scale: A number or a tensor of one element, to use as every row's scale.
        amax_limit: The most that a finite `amax` counts as. Larger values saturate.
        qmax: The largest quantized value. By default it is the format's.
        scale_rounding: How an e8m0 scale is chosen. "ceil" saturates no value, "floor" is the OCP rule, and
            "even" is "floor" once `amax` is rounded to the format's precision.
        tensor_scale: A number or a tensor of one element, which multiplies every float8_e4m3fn scale.
    """

    dtype: torch.dtype
    _: dataclasses.KW_ONLY
    group_size: int | Literal["tensor"] | None = None
    scale_dtype: torch.dtype = torch.float32
    scale_layout: Literal["row", "column", "column_aligned", "blocked", "swizzled"] = "row"
    static_scale: torch.Tensor | float | None = None
    amax_limit: float | None = None
    qmax: float | None = None
    scale_rounding: Literal["ceil", "floor", "even"] = "ceil"
    tensor_scale: torch.Tensor | float | None = None

    def __post_init__(self) -> None:
        _check_choice("scale_layout", self.scale_layout, _PUBLIC_LAYOUTS)
        if self.scale_dtype == torch.float8_e4m3fn and self.static_scale is not None:
            raise ArgumentError("float8_e4m3fn scales take a tensor_scale, and no static_scale")
        if self.scale_dtype != torch.float8_e4m3fn and self.tensor_scale is not None:
            raise ArgumentError(
                f"tensor_scale needs float8_e4m3fn scales, but scale_dtype is {self.scale_dtype}"
            )
        tensor, fields = unpack(self)
        resolve_format(Format(*fields), tensor is not None)


def unpack(quant: object) -> tuple[torch.Tensor | None, tuple[Any, ...]]:
    """Return a `Quant`'s tensor, and its other fields in the order of `Format`."""
    if not isinstance(quant, Quant):
        raise TypeError(f"quant must be a wavenorm.Quant, such as Quant(torch.int8), but got {quant!r}")
    static = quant.static_scale if quant.tensor_scale is None else quant.tensor_scale
    tensor, value = (static, None) if isinstance(static, torch.Tensor) else (None, static)
    scales = quant.group_size, quant.scale_dtype, quant.scale_layout
    return tensor, (quant.dtype, *scales, value, quant.amax_limit, quant.qmax, quant.scale_rounding)


def resolve_format(given: Format, static_tensor: bool) -> Format:
    """Check the fields of a `Format` as the user gave them, and fill in their defaults."""
    dtype = _name("dtype", given.dtype, tuple(ELEMENTS))
    scale_dtype = _name("scale_dtype", given.scale_dtype, SCALES)
    size, layout = grouping(given.group_size, given.scale_layout)
    found = Format(
        dtype,
        size,
        scale_dtype,
        layout,
        None if given.static_scale is None else real(static_name(scale_dtype), given.static_scale),
        None if given.amax_limit is None else real("amax_limit", given.amax_limit),
        ELEMENTS[dtype].largest if given.qmax is None else real("qmax", given.qmax),
        given.scale_rounding,
        given.num_rows_factor,
    )
    check_format(found, static_tensor)
    if found.scale_dtype != "float16":
        return found
    # A finite value must saturate before its scale overflows.
    return found._replace(
        amax_limit=min(found.amax_limit or math.inf, torch.finfo(torch.float16).max * found.qmax)
    )


def grouping(group_size: Any, layout: str) -> tuple[int | None, str]:
    """Return a user's `group_size` and `scale_layout` as `Format` holds them."""
    if isinstance(group_size, str) and group_size == "tensor":
        if layout != "row":
            raise ArgumentError(f'group_size="tensor" gives one scale, so it takes no {layout!r} layout')
        return None, "tensor"
    if group_size is not None and not is_integer(group_size):
        raise TypeError(f'group_size must be an int, "tensor" or None, but got {group_size!r}')
    return None if group_size is None else int(group_size), layout


def stored_dtype(element: str) -> torch.dtype:
    """Return the dtype of a tensor of quantized values. torch has no op for int4, so that comes as uint8."""
    return torch.uint8 if element == "int4" else getattr(torch, element)


def element_name(dtype: torch.dtype) -> str:
    """Undo `stored_dtype`."""
    return "int4" if dtype == torch.uint8 else dtype_name(dtype)


def static_name(scale_dtype: str) -> str:
    """Return what the user calls a format's `static_scale`."""
    return "tensor_scale" if scale_dtype == TWO_LEVEL else "static_scale"


def check_format(format: Format, static_tensor: bool) -> None:
    """Raise unless a format's fields are in range and go together."""
    choices = {
        "dtype": ELEMENTS,
        "scale_dtype": SCALES,
        "scale_layout": _LAYOUTS,
        "scale_rounding": ROUNDINGS,
    }
    for name, names in choices.items():
        _check_choice(name, getattr(format, name), tuple(names))
    if not is_integer(format.num_rows_factor) or not 0 < format.num_rows_factor < 2**31:
        raise ArgumentError(f"num_rows_factor must be a positive int, but got {format.num_rows_factor!r}")
    if format.group_size is not None and format.group_size < 1:
        raise ArgumentError(
            f"group_size must be positive, or None for one scale to a row, but got {format.group_size}"
        )
    numbers = {
        "group_size": format.group_size,
        static_name(format.scale_dtype): format.static_scale,
        "amax_limit": format.amax_limit,
    }
    for name, value in numbers.items():
        if value is not None and not _FLOAT32.tiny <= value <= _FLOAT32.max:
            raise ArgumentError(f"{name} must be positive and finite, as a normal float32, but got {value}")
    element, qmax = ELEMENTS[format.dtype], format.qmax
    if (format.dtype, qmax) != FULL_RANGE and (
        not 1 <= qmax <= element.largest or qmax % element.spacing(qmax)
    ):
        raise ArgumentError(
            f"qmax must lie in [1, {element.largest:g}] and be a value of {format.dtype}, but got {qmax}"
        )
    _check_scales(format, static_tensor or format.static_scale is not None)


def _check_scales(format: Format, static: bool) -> None:
    dtype, layout = format.scale_dtype, format.scale_layout
    if layout in TILED and dtype not in BYTE_SCALES:
        raise ArgumentError(f"scale_layout={layout!r} needs e8m0 or e4m3 scales, but scale_dtype is {dtype}")
    if format.scale_rounding != "ceil" and dtype != POWER_OF_TWO:
        raise ArgumentError(
            f"scale_rounding={format.scale_rounding!r} needs e8m0 scales, but scale_dtype is {dtype}"
        )
    if dtype == TWO_LEVEL:
        if format.group_size is None:
            raise ArgumentError("float8_e4m3fn scales need an int as group_size, such as NVFP4's 16")
    elif static and (
        (format.group_size, format.amax_limit, dtype) != (None, None, "float32") or layout == "tensor"
    ):
        raise ArgumentError(
            "static_scale is one float32 scale, so it takes no group_size, amax_limit or scale_dtype"
        )


def _check_choice(argument: str, value: object, names: tuple[str, ...]) -> None:
    if value not in names:
        raise ArgumentError(f"{argument} must be one of {names}, but got {value!r}")


def _name(argument: str, dtype: object, names: tuple[str, ...]) -> str:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{argument} must be a torch.dtype, but got {dtype!r}")
    if dtype_name(dtype) not in names:
        raise ArgumentError(f"{argument} must be one of torch's {', '.join(names)}, but got {dtype}")
    return dtype_name(dtype)


MXFP8 = Quant(torch.float8_e4m3fn, group_size=32, scale_dtype=torch.float8_e8m0fnu)
MXFP4 = Quant(torch.float4_e2m1fn_x2, group_size=32, scale_dtype=torch.float8_e8m0fnu)
NVFP4 = Quant(torch.float4_e2m1fn_x2, group_size=16, scale_dtype=torch.float8_e4m3fn)


def fp8_dtype(device: torch.device | str | int) -> torch.dtype:
    """Return the e4m3 flavour of a device, or of a target such as "gfx942": fnuz on the MI300, else fn."""
    if isinstance(device, str) and device.startswith(("gfx", "sm_")):
        target = named_target(device)
    elif (device := torch.device(device)).type == "cuda":
        target = device_target(device)
    else:
        return torch.float8_e4m3fn
    return torch.float8_e4m3fnuz if "float8_e4m3fnuz" in target.fp8 else torch.float8_e4m3fn
