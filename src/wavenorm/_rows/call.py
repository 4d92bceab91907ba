"""Routes a call to the kernels, the traced op or the reference."""

import functools
from typing import Any

import torch
import torch.fx

from wavenorm._layout import Signature, Spec, signature
from wavenorm._rows import executables, reference
from wavenorm._rows.autograd import RowNormFunction
from wavenorm._rows.checks import Options, check_types, resolve
from wavenorm._rows.norm import Inputs, RowNorm
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable


def row_norm(inputs: Inputs[torch.Tensor], options: Options) -> Any:
    """Return the output, or (output, sum) if there is a residual."""
    if dispatch.observed(inputs) or dispatch.transformed() or dispatch.disabled():
        return _row_norm_indirect(inputs, options)

    input, residual, weight, bias, input_bias = inputs
    training = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
    autocast = torch._C._is_any_autocast_enabled() and autocasts(options, input.device)
    try:
        norm, executable = _prepare(options, autocast, training, *map(signature, inputs))
    except (TypeError, RuntimeError):
        # A bad argument, an option that cannot be hashed, or a tensor that has no strides.
        executable = None
    if not isinstance(executable, Executable):
        return _row_norm_indirect(inputs, options)
    if training:
        return RowNormFunction.apply(input, residual, weight, bias, input_bias, norm, executable)
    results = executable(inputs.present())
    return results["output"] if residual is None else (results["output"], results["sum"])


def autocasts(options: Options, device: torch.device) -> bool:
    """Return whether torch's own norm would give float32 here, under autocast."""
    return dispatch.autocasts_to_float32("aten::layer_norm" if options.centred else "aten::rms_norm", device)


@functools.lru_cache(executables.CACHE_SIZE)
def _prepare(
    options: Options, autocast: bool, training: bool, *signatures: Signature
) -> tuple[RowNorm, Executable | str]:
    """Check and plan. Both depend on these arguments alone, so a repeated call skips them."""
    specs: Inputs[Any] = Inputs(*(fields and Spec(*fields) for fields in signatures))
    norm = resolve(options, specs, autocast)
    return norm, executables.forward(norm, training, *signatures)


def _row_norm_indirect(inputs: Inputs[torch.Tensor], options: Options) -> Any:
    """Take any call, with no cache and no raw launch."""
    for tensor in inputs:
        if isinstance(tensor, torch.fx.Proxy):
            return tensor.tracer.create_proxy("call_function", row_norm, (inputs, options), {})
    check_types(inputs)
    device = inputs.input.device
    norm = resolve(options, inputs, autocasts(options, device))
    if not (dispatch.transformed() or dispatch.disabled()):
        dtypes = [tensor.dtype for tensor in inputs if tensor is not None]
        reason = dispatch.unsupported_subclass(inputs) or executables.refusal(norm, dtypes, device)
        if reason is None:
            output, total, _, _ = torch.ops.wavenorm.row_norm(*inputs, *norm)
            return output if inputs.residual is None else (output, total)
        dispatch.report_fallback(reason, device.type)
    output, total = reference.row_norm(inputs, norm)
    return output if total is None else (output, total)
