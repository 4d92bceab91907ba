"""Routes a call to the kernels, the traced op or the reference.

`row_norm` runs on every eager call, where a NamedTuple or a comprehension shows in the host time.
So it takes bare tuples, with the fields of `Inputs` and of `Options`.
"""

import functools
from typing import Any

import torch
import torch.fx
from torch import _C

from wavenorm._errors import ArgumentError
from wavenorm._layout import Signature, Spec, signatures
from wavenorm._rows import autograd, executables, reference
from wavenorm._rows.checks import Options, check_types, resolve
from wavenorm._rows.norm import Inputs, RowNorm
from wavenorm._runtime import dispatch
from wavenorm._runtime.launch import Executable


def row_norm(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Return the output, or (output, sum) if there is a residual."""
    if not dispatch.direct(inputs):
        return _row_norm_indirect(Inputs(*inputs), Options(*options))

    input, residual, weight, bias, input_bias = inputs
    try:
        training = _C.is_grad_enabled() and _C._any_requires_grad(*inputs)
        autocast = _C._is_any_autocast_enabled() and _autocasts(options[0], input.device)
        norm, executable = _prepare(options, autocast, training, *signatures(inputs))
    except (AttributeError, TypeError, RuntimeError):
        # A bad argument, an option that cannot be hashed, or a tensor that has no strides.
        executable = None
    if type(executable) is not Executable:
        return _row_norm_indirect(Inputs(*inputs), Options(*options))

    tensors = {"input": input, "residual": residual, "weight": weight, "bias": bias, "input_bias": input_bias}
    if training:
        return autograd.apply(input, residual, weight, bias, input_bias, (norm, executable, tensors))
    executable.run(tensors)
    return tensors["output"] if residual is None else (tensors["output"], tensors["sum"])


def checked(inputs: Inputs[torch.Tensor], options: Options) -> RowNorm:
    """Return what a call computes here and now, or raise."""
    check_types(inputs)
    if _is_ragged(inputs.input):
        raise ArgumentError("input is a strided nested tensor, which runs as one call for each component")
    return resolve(options, inputs, _autocasts(options.centred, inputs.input.device))


def _autocasts(centred: bool, device: torch.device) -> bool:
    """Return whether torch's own norm would give float32 here, under autocast."""
    return dispatch.autocasts_to_float32("aten::layer_norm" if centred else "aten::rms_norm", device)


@functools.lru_cache(executables.CACHE_SIZE)
def _prepare(
    options: tuple[Any, ...], autocast: bool, training: bool, *described: Signature
) -> tuple[RowNorm, Executable | str]:
    """Check and plan. Both depend on these arguments alone, so a repeated call skips them."""
    if any(isinstance(option, torch.Tensor) for option in options):
        raise TypeError("a tensor's value may change, so it cannot be part of a key")
    specs: Inputs[Any] = Inputs(*(fields and Spec(*fields) for fields in described))
    norm = resolve(Options(*options), specs, autocast)
    return norm, executables.forward(norm, training, *described)


def _row_norm_indirect(inputs: Inputs[torch.Tensor], options: Options) -> Any:
    """Take any call, with no cache and no raw launch."""
    for tensor in inputs:
        if isinstance(tensor, torch.fx.Proxy):
            return tensor.tracer.create_proxy("call_function", row_norm, (tuple(inputs), tuple(options)), {})
    if dispatch.only_sets_default_device(inputs):
        with _C.DisableTorchFunction():
            return row_norm(tuple(inputs), tuple(options))
    if _is_ragged(inputs.input):
        return _row_norm_by_component(inputs, options)
    norm = checked(inputs, options)
    device = inputs.input.device
    if not (dispatch.transformed() or dispatch.disabled()):
        dtypes = [tensor.dtype for tensor in inputs if tensor is not None]
        reason = dispatch.unsupported_subclass(inputs) or executables.refusal(norm, dtypes, device)
        if reason is None:
            output, total, _, _ = torch.ops.wavenorm.row_norm(*inputs, *norm)
            return output if inputs.residual is None else (output, total)
        dispatch.report_fallback(reason, device.type)
    output, total = reference.row_norm(inputs, norm)
    return output if total is None else (output, total)


def _is_ragged(input: object) -> bool:
    """Return whether this is a nested tensor of the kind that has no shape."""
    return isinstance(input, torch.Tensor) and input.is_nested and input.layout == torch.strided


def _row_norm_by_component(inputs: Inputs[torch.Tensor], options: Options) -> Any:
    """Normalize each component of such a tensor as a batch of one."""
    terms = [inputs.input] if inputs.residual is None else [inputs.input, inputs.residual]
    results = []
    for components in zip(*(term.unbind() for term in terms), strict=True):
        input, residual = (*(component[None] for component in components), None)[:2]
        result = row_norm((input, residual, *inputs[2:]), tuple(options))
        results.append((result,) if residual is None else result)
    nested = [
        torch.nested.as_nested_tensor([result[index][0] for result in results]) for index in range(len(terms))
    ]
    return nested[0] if inputs.residual is None else tuple(nested)
