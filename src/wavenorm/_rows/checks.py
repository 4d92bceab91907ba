"""Checks a call's arguments and fills in their defaults."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from wavenorm._checks import (
    FLOATS,
    check_activation,
    check_saved,
    check_tensor,
    float_dtype,
    group_count,
    is_integer,
    output_dtype,
    output_format,
    real,
)
from wavenorm._errors import ArgumentError
from wavenorm._layout import Spec, holds
from wavenorm._rows.norm import MODULATION, PARAMETERS, Inputs, RowNorm
from wavenorm._rows.problem import STATISTICS, statistics_shape

_COMPLEX = (torch.complex64, torch.complex128)


class Options(NamedTuple):
    """A call's other arguments, as the user gave them."""

    centred: bool
    normalized_shape: Any
    eps: Any
    dim: Any = None
    num_groups: Any = 1
    round_before_weight: Any = False
    weight_offset: Any = 0.0
    activation: Any = None
    gate_first: Any = False
    gate_activation: Any = "silu"
    out_dtype: Any = None
    memory_format: Any = None
    residual_dtype: Any = None


def resolve(options: Options, inputs: Inputs[Any], autocast: bool) -> RowNorm:
    """Return what a call computes, or raise. `inputs` may be tensors or their specs."""
    input = inputs.input
    start, stop = _normalized_axes(options, input.shape)
    _check_tensors(options.centred, inputs, start, stop)
    check_activation(options.activation)
    _check_gate(options.gate_first, options.gate_activation, inputs.gate)
    weight_offset = real("weight_offset", options.weight_offset)
    if inputs.weight is None and weight_offset != 0:
        raise ArgumentError(f"weight_offset={weight_offset} needs a weight, but weight is None")

    sum_dtype = input.dtype
    for term in (inputs.input_bias, inputs.residual):
        if term is not None:
            sum_dtype = torch.promote_types(sum_dtype, term.dtype)
    rounding = None
    if options.round_before_weight is not False and options.round_before_weight is not None:
        given = None if options.round_before_weight is True else options.round_before_weight
        rounding = float_dtype("round_before_weight", given, input.dtype)
    eps = options.eps
    if eps is None and not options.centred:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    memory_format = torch.contiguous_format if options.dim is None else torch.preserve_format
    return RowNorm(
        options.centred,
        start,
        stop,
        group_count(options.num_groups, input.shape[start], "normalized_shape[0]"),
        real("eps", eps),
        weight_offset,
        rounding,
        options.activation,
        bool(options.gate_first),
        options.gate_activation,
        float_dtype("residual_dtype", options.residual_dtype, sum_dtype),
        output_dtype(options.out_dtype, input.dtype, autocast),
        output_format(options.memory_format, memory_format, len(input.shape)),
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
    group_count(norm.groups, input.shape[norm.start], "normalized_shape[0]")
    check_activation(norm.activation)
    inputs: Inputs[Any] = Inputs(*map(tensors.get, Inputs._fields))
    _check_gate(norm.gate_first, norm.gate_activation, inputs.gate)
    _check_tensors(norm.centred, inputs, norm.start, norm.stop)
    for name in tensors.keys() - Inputs._fields:
        shape = statistics_shape(input.shape, norm) if name in STATISTICS else tuple(input.shape)
        check_saved(name, tensors[name], shape, input.device)


def _check_gate(first: object, activation: object, gate: object) -> None:
    if activation not in ("silu", "sigmoid"):
        raise ArgumentError(f"gate_activation must be 'silu' or 'sigmoid', but got {activation!r}")
    if first not in (True, False):
        raise TypeError(f"gate_first must be a bool, but got {first!r}")
    if gate is None and (first or activation != "silu"):
        option = "gate_first=True" if first else f"gate_activation={activation!r}"
        raise ArgumentError(f"{option} needs a gate, but gate is None")


def _normalized_axes(options: Options, shape: Sequence[int]) -> tuple[int, int]:
    wanted, dim, rank = options.normalized_shape, options.dim, len(shape)
    if is_integer(wanted):
        wanted = (wanted,)
    if not isinstance(wanted, (tuple, list)) or not all(is_integer(size) for size in wanted):
        raise TypeError(f"normalized_shape must be an int or a sequence of ints, but got {wanted!r}")
    if len(wanted) == 0:
        raise ArgumentError("normalized_shape must have at least one size, but it is empty")
    if dim is None:
        start = rank - len(wanted)
    elif not is_integer(dim):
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
    dtypes = FLOATS + _COMPLEX if input.dtype in _COMPLEX and not centred else FLOATS
    for name, tensor in zip(Inputs._fields, inputs, strict=True):
        if tensor is None:
            continue
        shape = tuple(tensor.shape)
        check_tensor(name, tensor, input.device, dtypes)
        if name not in PARAMETERS:
            if shape != tuple(input.shape):
                raise ArgumentError(f"{name} must have input's shape, {tuple(input.shape)}, but has {shape}")
        elif name in MODULATION:
            if not _modulates(shape, input.shape, range(start, stop)):
                raise ArgumentError(
                    f"{name} must have input's shape, {tuple(input.shape)}, with 1 for any axes that are "
                    f"not normalized, but has shape {shape}"
                )
        elif not _covers(shape, input.shape[:start], tuple(input.shape[start:stop])):
            raise ArgumentError(
                f"{name} must have shape {tuple(input.shape[start:stop])}, after any axes that broadcast "
                f"to input's leading {tuple(input.shape[:start])}, but has shape {shape}"
            )


def _covers(shape: tuple[int, ...], leading: Sequence[int], normalized: tuple[int, ...]) -> bool:
    extra = len(shape) - len(normalized)
    if extra < 0 or extra > len(leading) or shape[extra:] != normalized:
        return False
    return all(shape[axis] in (1, leading[axis - extra]) for axis in range(extra))


def _modulates(shape: tuple[int, ...], full: Sequence[int], normalized: range) -> bool:
    return len(shape) == len(full) and all(
        (axis not in normalized and holds(size == 1)) or size == full[axis] for axis, size in enumerate(shape)
    )
