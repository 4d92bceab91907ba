"""A row norm's two passes as calls of their own, which `wavenorm.ops` exports."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from wavenorm._checks import check_saved, check_tensor, check_writable
from wavenorm._errors import ArgumentError
from wavenorm._layout import Spec, spec_of
from wavenorm._routing import executables
from wavenorm._routing.family import present
from wavenorm._rows import buffers, checks, planner, reference
from wavenorm._rows.functional import hashable
from wavenorm._rows.norm import Inputs, Request, RowNorm
from wavenorm._rows.problem import STATISTICS
from wavenorm._runtime import dispatch
from wavenorm._runtime.into import check_apart
from wavenorm._runtime.launch import Executable
from wavenorm._schedule import Schedule
from wavenorm._target import Target

Shape = int | Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    """The output, and float32 statistics for each row. RMSNorm has no `mean`."""

    output: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Gradients:
    """The gradient of each tensor that was given."""

    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


# The planner's name for each field.
_NAMES: dict[type, dict[str, str]] = {
    Forward: {name: name for name in ("output", "mean", "rstd")},
    Gradients: {name: f"grad_{name}" for name in ("input", "weight", "bias")},
}


def layer_norm_forward(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    out: Forward | None = None,
) -> Forward:
    """Apply `wavenorm.layer_norm`, and return its statistics too. Any tensors in `out` are written to."""
    return _run(*describe(layer_norm_forward, locals()))


def rms_norm_forward(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    out: Forward | None = None,
) -> Forward:
    """Apply `wavenorm.rms_norm`, and return its statistics too. Any tensors in `out` are written to."""
    return _run(*describe(rms_norm_forward, locals()))


def layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dim: int | None = None,
    out: Gradients | None = None,
) -> Gradients:
    """Return LayerNorm's gradients, each in its tensor's dtype or in that of its buffer in `out`."""
    return _run(*describe(layer_norm_backward, locals()))


def rms_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    rstd: Tensor,
    weight: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    out: Gradients | None = None,
) -> Gradients:
    """Return RMSNorm's gradients, each in its tensor's dtype or in that of its buffer in `out`."""
    return _run(*describe(rms_norm_backward, locals()))


# Whether each function centres, and what it returns.
PASSES: dict[Callable[..., Any], tuple[bool, type]] = {
    layer_norm_forward: (True, Forward),
    rms_norm_forward: (False, Forward),
    layer_norm_backward: (True, Gradients),
    rms_norm_backward: (False, Gradients),
}


def describe(
    function: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[type, RowNorm, dict[str, Tensor]]:
    """Check a call. Return its kind of result, its norm, and its tensors and buffers by name."""
    (centred, kind), out = PASSES[function], arguments["out"]
    if not (out is None or isinstance(out, kind)):
        raise TypeError(f"out must be a wavenorm.ops.{kind.__name__}, but got {type(out).__name__}")
    required = [name for name in ("input", "grad_output", *STATISTICS) if name in arguments]
    tensors = {name: arguments[name] for name in required}
    tensors |= present(("weight", "bias"), (arguments["weight"], arguments["bias"]))
    given = present(list(_NAMES[kind].values()), [getattr(out, field, None) for field in _NAMES[kind]])
    for name, tensor in (tensors | given).items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
        check_tensor(name, tensor, tensors["input"].device)

    shape = hashable(arguments["normalized_shape"])
    options = checks.Options(centred, shape, arguments.get("eps", 0.0), arguments["dim"])
    norm = checks.resolve(options, _inputs(tensors), autocast=False)
    specs = {name: spec_of(tensor) for name, tensor in tensors.items()}
    checks.check_against(norm, specs)
    results = _results(kind, norm, specs)
    for name, buffer in given.items():
        if name not in results:
            raise ArgumentError(f"out has a tensor for {name}, which this call does not compute")
        check_saved(name, spec_of(buffer), results[name].shape, results[name].device)
        check_writable(name, buffer)
    for name, tensor in (tensors | given).items():
        # The kernels take these as so much dense memory.
        dense = name in STATISTICS or name in ("grad_weight", "grad_bias")
        like = results.get(name) or buffers.forward_outputs(norm, specs, True)["rstd"]
        if dense and not _has_strides(tensor, like.strides):
            raise ArgumentError(f"{name} must have the strides {like.strides}, but has {tensor.stride()}")
        if name in STATISTICS and tensor.dtype != torch.float32:
            raise ArgumentError(f"{name} must be float32, but is {tensor.dtype}")
    return kind, norm, tensors | given


def plan_pass(norm: RowNorm, specs: Mapping[str, Spec], kind: type, target: Target) -> Schedule:
    """Plan a pass. Any buffers among the tensors become its outputs, as they are."""
    given = {name: specs[name] for name in _NAMES[kind].values() if name in specs}
    inputs = {name: spec for name, spec in specs.items() if name not in given}
    if kind is Forward:
        return planner.plan_forward(norm, inputs, True, target, layouts=given)
    return planner.plan_backward(norm, inputs, _request(inputs), target, layouts=given)


def _run(kind: type, norm: RowNorm, tensors: dict[str, Tensor]) -> Any:
    names, device = _NAMES[kind], tensors["input"].device
    given = {name: tensors[name] for name in names.values() if name in tensors}
    if torch.compiler.is_compiling() or not (dispatch.direct(tensors.values()) or dispatch.disabled()):
        raise ArgumentError(
            "wavenorm.ops takes plain tensors outside any tracer. To trace, use wavenorm's norms"
        )
    if device.type != "meta":
        check_apart(tensors, tuple(given))
    executable: Executable | str = dispatch.DISABLED
    if not dispatch.disabled():
        executable = executables.planned(plan_pass, norm, tensors, kind)
    with torch.no_grad():
        if isinstance(executable, str):
            if not dispatch.disabled():
                dispatch.report_fallback(executable, device.type)
            found = _reference(kind, norm, tensors)
            found |= {name: buffer.copy_(found[name]) for name, buffer in given.items()}
        else:
            found = executable.run_into(tensors, {})
    return kind(**{field: found.get(name) for field, name in names.items()})


def _reference(kind: type, norm: RowNorm, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if kind is Forward:
        norm = norm._replace(out_dtype=tensors.get("output", tensors["input"]).dtype)
        return reference.row_norm(_inputs(tensors), norm) | reference.statistics(_inputs(tensors), norm)
    return reference.gradients_from_statistics(tensors, norm)


def _inputs(tensors: Mapping[str, Any]) -> Inputs[Any]:
    return Inputs(*map(tensors.get, Inputs._fields))


def _request(specs: Mapping[str, Spec]) -> Request:
    return Request(tuple(name in specs for name in Inputs._fields), specs["input"].dtype, None, False)


def _results(kind: type, norm: RowNorm, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    if kind is Forward:
        return buffers.forward_outputs(norm, specs, True)
    return buffers.backward_outputs(norm, specs, _request(specs))


def _has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(size == 1 or ours == theirs for size, ours, theirs in axes)


for _result in _NAMES:
    pytree.register_dataclass(_result, serialized_type_name=f"wavenorm.ops.{_result.__name__}")
