"""Checks a call's arguments and fills in their defaults."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch

from wavenorm._errors import ArgumentError
from wavenorm._layout import Spec
from wavenorm._rows.norm import PARAMETERS, Activation, Inputs, RowNorm
from wavenorm._rows.problem import STATISTICS, statistics_shape

_ACTIVATIONS = get_args(Activation)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)
_FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


class Options(NamedTuple):
    """A call's other arguments, as the user gave them."""

    centred: bool
    normalized_shape: Any
    eps: Any
    dim: Any
    num_groups: Any
    round_before_weight: Any
    weight_offset: Any
    activation: Any
    out_dtype: Any
    memory_format: Any
    residual_dtype: Any = None


def check_types(inputs: Inputs[Any]) -> None:
    """Raise unless each tensor argument is one."""
    for name, value in zip(Inputs._fields, inputs, strict=True):
        if not isinstance(value, torch.Tensor) and (value is not None or name == "input"):
            raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")


def resolve(options: Options, inputs: Inputs[Any], autocast: bool) -> RowNorm:
    """Return what a call computes, or raise. `inputs` may be tensors or their specs."""
    input = inputs.input
    start, stop = _normalized_axes(options, input.shape)
    _check_tensors(options.centred, inputs, start, stop)
    _check_activation(options.activation)
    weight_offset = _real("weight_offset", options.weight_offset)
    if inputs.weight is None and weight_offset != 0:
        raise ArgumentError(f"weight_offset={weight_offset} needs a weight, but weight is None")

    sum_dtype = input.dtype
    for term in (inputs.input_bias, inputs.residual):
        if term is not None:
            sum_dtype = torch.promote_types(sum_dtype, term.dtype)
    rounding = options.round_before_weight
    if isinstance(rounding, bool):
        rounding = input.dtype if rounding else None
    eps = options.eps
    if eps is None and not options.centred:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    out_dtype = torch.float32 if autocast and input.dtype.itemsize < 4 else input.dtype
    return RowNorm(
        options.centred,
        start,
        stop,
        _groups(options.num_groups, input.shape[start]),
        _real("eps", eps),
        weight_offset,
        _dtype("round_before_weight", options.round_before_weight, rounding),
        options.activation,
        _dtype("residual_dtype", options.residual_dtype, sum_dtype),
        _dtype("out_dtype", options.out_dtype, out_dtype),
        _memory_format(options, len(input.shape)),
    )


def check_against(norm: RowNorm, tensors: Mapping[str, Spec]) -> None:
    """Raise unless these tensors suit a norm that was resolved earlier.

    A traced graph may be given other shapes, and a parameter may change before backward runs.
    """
    input = tensors["input"]
    if not 0 <= norm.start < norm.stop <= len(input.shape):
        raise ArgumentError(
            f"input of shape {tuple(input.shape)} has no axes {norm.start} to {norm.stop - 1}"
        )
    _groups(norm.groups, input.shape[norm.start])
    _check_activation(norm.activation)
    inputs: Inputs[Any] = Inputs(*map(tensors.get, Inputs._fields))
    _check_tensors(norm.centred, inputs, norm.start, norm.stop)
    for name in tensors.keys() - Inputs._fields:
        spec = tensors[name]
        shape = statistics_shape(input.shape, norm) if name in STATISTICS else tuple(input.shape)
        if (tuple(spec.shape), spec.device) != (shape, input.device):
            raise ArgumentError(
                f"{name} must be {shape} on {input.device}, but is {tuple(spec.shape)} on {spec.device}"
            )


def _check_activation(name: object) -> None:
    if name is not None and name not in _ACTIVATIONS:
        raise ArgumentError(f"activation must be one of {_ACTIVATIONS}, but got {name!r}")


def _is_integer(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        # Under `torch.jit.trace`, every size is one of these.
        return value.dim() == 0 and value.dtype in (torch.int32, torch.int64)
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def _real(name: str, value: Any) -> float:
    scalar = isinstance(value, torch.Tensor) and value.dim() == 0 and not value.requires_grad
    if not (scalar or isinstance(value, (float, int, torch.SymFloat, numbers.Real))):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    return float(value)


def _dtype(name: str, given: Any, default: Any) -> Any:
    if given is None or (isinstance(given, bool) and name == "round_before_weight"):
        return default
    if not isinstance(given, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, but got {given!r}")
    if given not in _FLOATS:
        raise ArgumentError(f"{name} must be float32, float16, bfloat16 or float64, but got {given}")
    return given


def _normalized_axes(options: Options, shape: Sequence[int]) -> tuple[int, int]:
    wanted, dim, rank = options.normalized_shape, options.dim, len(shape)
    if _is_integer(wanted):
        wanted = (wanted,)
    if not isinstance(wanted, (tuple, list)) or not all(_is_integer(size) for size in wanted):
        raise TypeError(f"normalized_shape must be an int or a sequence of ints, but got {wanted!r}")
    if len(wanted) == 0:
        raise ArgumentError("normalized_shape must have at least one size, but it is empty")
    if dim is None:
        start = rank - len(wanted)
    elif not _is_integer(dim):
        raise TypeError(f"dim must be an int or None, but got {dim!r}")
    elif -rank <= dim < rank:
        start = int(dim) % rank
    else:
        raise ArgumentError(
            f"dim must lie in [{-rank}, {rank}) for input of shape {tuple(shape)}, but got {dim}"
        )
    stop = start + len(wanted)
    if start < 0 or tuple(shape[start:stop]) != tuple(wanted):
        where = "trailing axes" if dim is None else f"axes from dim={dim} on"
        raise ArgumentError(
            f"normalized_shape is {tuple(wanted)}, but must match the {where} of input, "
            f"whose shape is {tuple(shape)}"
        )
    return start, stop


def _check_tensors(centred: bool, inputs: Inputs[torch.Tensor | Spec], start: int, stop: int) -> None:
    input = inputs.input
    # torch's rms_norm takes complex numbers, and its layer_norm does not.
    dtypes = _FLOATS + _COMPLEX if input.dtype in _COMPLEX and not centred else _FLOATS
    for name, tensor in zip(Inputs._fields, inputs, strict=True):
        if tensor is None:
            continue
        shape = tuple(tensor.shape)
        if tensor.dtype not in dtypes:
            raise ArgumentError(
                f"{name} must be float32, float16, bfloat16 or float64, but is {tensor.dtype}"
            )
        if tensor.device != input.device:
            raise ArgumentError(
                f"{name} must be on input's device, {input.device}, but is on {tensor.device}"
            )
        if name == "residual" and shape != tuple(input.shape):
            raise ArgumentError(f"residual must have input's shape, {tuple(input.shape)}, but has {shape}")
        if name in PARAMETERS and not _covers(shape, input.shape[:start], tuple(input.shape[start:stop])):
            raise ArgumentError(
                f"{name} must have shape {tuple(input.shape[start:stop])}, after any axes that broadcast "
                f"to input's leading {tuple(input.shape[:start])}, but has shape {shape}"
            )


def _covers(shape: tuple[int, ...], leading: Sequence[int], normalized: tuple[int, ...]) -> bool:
    extra = len(shape) - len(normalized)
    if extra < 0 or extra > len(leading) or shape[extra:] != normalized:
        return False
    return all(shape[axis] in (1, leading[axis - extra]) for axis in range(extra))


def _groups(groups: Any, size: int) -> int:
    if not _is_integer(groups):
        raise TypeError(f"num_groups must be an int, but got {groups!r}")
    if groups < 1 or (groups > 1 and size % groups):
        raise ArgumentError(
            f"num_groups must be a positive divisor of normalized_shape[0] = {size}, but got {groups}"
        )
    return int(groups)


def _memory_format(options: Options, rank: int) -> torch.memory_format:
    given = options.memory_format
    if given is None:
        return torch.contiguous_format if options.dim is None else torch.preserve_format
    if not isinstance(given, torch.memory_format):
        raise TypeError(f"memory_format must be a torch.memory_format, but got {given!r}")
    if _FORMAT_RANKS.get(given, rank) != rank:
        raise ArgumentError(
            f"memory_format={given} needs input of rank {_FORMAT_RANKS[given]}, but its rank is {rank}"
        )
    return given
