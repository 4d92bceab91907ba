"""The `torch.ops.wavenorm` operators, which tracers record and exported programs store.

The schemas are public. They may gain trailing arguments with defaults, and nothing else.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._errors import FallbackError
from wavenorm._layout import Spec, signatures, spec_of
from wavenorm._rows import buffers, executables, reference
from wavenorm._rows.norm import BACKWARD_INPUTS, Inputs, Request, RowNorm
from wavenorm._runtime import dispatch

_NORM = (
    "bool centred, int start, int stop, int groups, float eps, float weight_offset, ScalarType? rounding, "
    "str? activation, ScalarType sum_dtype, ScalarType out_dtype, MemoryFormat memory_format"
)
FORWARD_OUTPUTS = ("output", "sum", "mean", "rstd")

# Both ops derive their outputs' strides from their inputs', so a compiler must keep those.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
torch.library.define(
    "wavenorm::row_norm",
    f"(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? input_bias, {_NORM})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
torch.library.define(
    "wavenorm::row_norm_backward",
    "(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor? weight, Tensor? bias, Tensor? input_bias,"
    f" Tensor? mean, Tensor rstd, bool[] needed, ScalarType input_dtype, ScalarType? residual_dtype, {_NORM})"
    " -> Tensor[]",
    tags=_TAGS,
)


def split_forward(arguments: Sequence[Any]) -> tuple[Inputs[torch.Tensor], RowNorm]:
    """Sort the forward op's arguments into tensors and options."""
    count = len(Inputs._fields)
    return Inputs(*arguments[:count]), RowNorm(*arguments[count:])


def _split_backward(arguments: Sequence[Any]) -> tuple[dict[str, torch.Tensor], Request, RowNorm]:
    count = len(BACKWARD_INPUTS)
    needed, input_dtype, residual_dtype, *norm = arguments[count:]
    tensors = {
        name: tensor for name, tensor in zip(BACKWARD_INPUTS, arguments, strict=False) if tensor is not None
    }
    return tensors, Request(tuple(needed), input_dtype, residual_dtype), RowNorm(*norm)


def gradient_names(request: Request) -> list[str]:
    """Name the backward op's results."""
    return list(dict.fromkeys(request.gradients().values()))


def _forward_results(tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """An op cannot return None, so an absent result is a tensor of no elements."""
    return tuple(
        tensors[name] if name in tensors else tensors["rstd"].new_empty(0) for name in FORWARD_OUTPUTS
    )


def _specs(tensors: Mapping[str, torch.Tensor]) -> dict[str, Spec]:
    return {name: spec_of(tensor) for name, tensor in tensors.items()}


@torch.library.impl("wavenorm::row_norm", "default")
def _forward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    inputs, norm = split_forward(arguments)
    # A stored program may be loaded where the kernels cannot run.
    if not dispatch.disabled():
        executable = executables.forward(norm, True, *signatures(inputs))
        if not isinstance(executable, str):
            return _forward_results(executable.run(inputs.present()))
        dispatch.report_fallback(executable, inputs.input.device.type)
    output, total = reference.row_norm(inputs, norm)
    results = {"output": output, **reference.statistics(inputs, norm)}
    return _forward_results(results if total is None else {**results, "sum": total})


@torch.library.register_fake("wavenorm::row_norm")
def _forward_fake(*arguments: Any) -> tuple[torch.Tensor, ...]:
    inputs, norm = split_forward(arguments)
    outputs = buffers.forward_outputs(norm, _specs(inputs.present()), True)
    return _forward_results({name: spec.empty() for name, spec in outputs.items()})


@torch.library.impl("wavenorm::row_norm_backward", "default")
def _backward(*arguments: Any) -> list[torch.Tensor]:
    tensors, request, norm = _split_backward(arguments)
    executable = executables.backward(norm, request, *signatures(map(tensors.get, BACKWARD_INPUTS)))
    if isinstance(executable, str):
        raise FallbackError(f"row_norm_backward was traced for the kernels, but {executable}")
    results = executable.run(tensors)
    return [results[name] for name in gradient_names(request)]


@torch.library.register_fake("wavenorm::row_norm_backward")
def _backward_fake(*arguments: Any) -> list[torch.Tensor]:
    tensors, request, norm = _split_backward(arguments)
    outputs = buffers.backward_outputs(norm, _specs(tensors), request)
    return [outputs[name].empty() for name in gradient_names(request)]
