"""Checks a call's arguments and fills in their defaults."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from wavenorm._channels.norm import PER_SAMPLE, RUNNING, ChannelNorm, Inputs
from wavenorm._checks import (
    check_activation,
    check_saved,
    check_tensor,
    check_writable,
    group_count,
    output_dtype,
    output_format,
    real,
)
from wavenorm._errors import ArgumentError
from wavenorm._layout import Spec, holds


class Options(NamedTuple):
    """A call's other arguments, as the user gave them. `kind` is "batch", "group" or "instance"."""

    kind: str
    num_groups: Any
    training: Any
    momentum: Any
    eps: Any
    activation: Any
    out_dtype: Any
    memory_format: Any
    # Whether other ranks hold more of the batch, so that this share may be of any size.
    shared: bool = False


def resolve(options: Options, inputs: Inputs[Any], autocast: bool) -> ChannelNorm:
    """Return what a call computes, or raise. `inputs` may be tensors or their specs."""
    kind, shape = options.kind, tuple(inputs.input.shape)
    _check_tensors(inputs)
    check_constant(inputs.running_mean, inputs.running_var)
    check_activation(options.activation)
    groups = group_count(options.num_groups, shape[1], "input.shape[1]") if kind == "group" else None
    flag = "training" if kind == "batch" else "use_input_stats"
    if options.training not in (True, False):
        raise TypeError(f"{flag} must be a bool, but got {options.training!r}")
    frozen, eps = not options.training, real("eps", options.eps)
    if (inputs.running_mean is None) != (inputs.running_var is None):
        raise ArgumentError(
            "running_mean and running_var must both be given or both be None, but only one is given"
        )
    if frozen and inputs.running_mean is None:
        raise ArgumentError(f"{flag}=False needs running_mean and running_var, but they are None")
    if kind == "batch" and (eps < 0 or (eps == 0 and not frozen)):
        raise ArgumentError(
            f"eps must be {'non-negative' if frozen else 'positive during training'}, but got {eps}"
        )
    if not frozen:
        if not options.shared:
            _check_size(kind, shape, groups)
        for name in RUNNING if inputs.running_mean is not None else ():
            check_writable(name, getattr(inputs, name))
    return ChannelNorm(
        kind == "batch" or frozen,
        groups,
        frozen,
        eps,
        options.activation,
        output_dtype(options.out_dtype, inputs.input.dtype, autocast),
        output_format(options.memory_format, torch.preserve_format, len(shape)),
        None if frozen or inputs.running_mean is None else real("momentum", options.momentum),
    )


def check_against(norm: ChannelNorm, tensors: Mapping[str, Spec]) -> None:
    """Raise unless these tensors suit a norm that was resolved earlier, for other shapes perhaps."""
    input = tensors["input"]
    _check_tensors(Inputs(*map(tensors.get, Inputs._fields)))
    check_activation(norm.activation)
    if norm.groups is not None:
        group_count(norm.groups, input.shape[1], "input.shape[1]")
    if norm.frozen and not (
        norm.pooled and norm.groups is None and ("rstd" in tensors or tensors.keys() >= {*RUNNING})
    ):
        raise ArgumentError("frozen=True needs pooled=True, groups=None, running_mean and running_var")
    if norm.pooled and (norm.groups is not None or tensors.keys() & PER_SAMPLE):
        raise ArgumentError(f"pooled=True takes none of groups, {', '.join(PER_SAMPLE)}")
    for name in tensors.keys() - Inputs._fields:
        shape = norm.statistics_shape(input.shape) if name in ("mean", "rstd") else tuple(input.shape)
        check_saved(name, tensors[name], shape, input.device)


def check_constant(running_mean: object, running_var: object) -> None:
    """Raise if a running statistic requires a gradient. A spec does not tell, so every call asks."""
    for tensor in (running_mean, running_var):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            name = "running_mean" if tensor is running_mean else "running_var"
            raise ArgumentError(f"{name} has no gradient, but it requires one; detach it")


def _check_size(kind: str, shape: tuple[int, ...], groups: int | None) -> None:
    """Refuse the single values that torch refuses, in its words."""
    size = math.prod(list(shape[2:]))
    if kind != "instance":
        size *= shape[0] * (1 if groups is None else shape[1] // groups)
    if holds(size == 1):
        what = "spatial element" if kind == "instance" else "value per channel"
        raise ArgumentError(f"Expected more than 1 {what} when training, got input size {shape}")


def _check_tensors(inputs: Inputs[Any]) -> None:
    input, shape = inputs.input, tuple(inputs.input.shape)
    if len(shape) < 2:
        raise ArgumentError(
            f"input must have at least 2 dimensions, (batch, channels, ...), but has shape {shape}"
        )
    samples, channels = shape[:2]
    for name, tensor in zip(Inputs._fields, inputs, strict=True):
        if tensor is None:
            continue
        given = tuple(tensor.shape)
        if name == "batches":
            check_saved("num_batches_tracked", tensor, (), input.device)
            continue
        check_tensor(name, tensor, input.device)
        if name in ("input", "post_residual"):
            if given != shape:
                raise ArgumentError(f"{name} must have input's shape, {shape}, but has {given}")
        elif name in PER_SAMPLE:
            ones = (1,) * (len(shape) - 2)
            if not _per_sample(given, shape):
                raise ArgumentError(
                    f"{name} must have shape {(channels,)}, {(samples, channels)} or "
                    f"{(samples, channels, *ones)}, or 1 for the batch, for input of shape {shape}, "
                    f"but has shape {given}"
                )
        elif given != (channels,):
            raise ArgumentError(
                f"{name} must have shape {(channels,)}, for input of shape {shape}, but has shape {given}"
            )


def _per_sample(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if len(given) < 2:
        return given == (shape[1],)
    padded = len(given) in (2, len(shape)) and all(size == 1 for size in given[2:])
    return padded and given[1] == shape[1] and (holds(given[0] == 1) or given[0] == shape[0])
