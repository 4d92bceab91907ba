"""The `torch.ops.wavenorm` operators, which tracers record and exported programs store.

A family's forward op takes its inputs and then its norm. Its backward op takes its backward inputs,
a request and the norm. The schemas are public: they may gain trailing arguments with defaults, and
nothing else.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavenorm._errors import FallbackError
from wavenorm._layout import Spec, signatures, spec_of
from wavenorm._routing import executables
from wavenorm._routing.family import Family, Inputs, Named, Norm, Request, TrainableFamily, op_fields, present
from wavenorm._runtime import dispatch

# The ops derive their outputs' strides from their inputs', so a compiler must keep those.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def define(family: Family, forward_schema: str, backward_schema: str | None) -> None:
    """Define a family's op, and its backward op if it has a schema."""
    ops: list[tuple[str, str | None, Any, Any]] = [
        ("", forward_schema, _forward, _forward_fake),
        ("_backward", backward_schema, _backward, _backward_fake),
    ]
    for suffix, schema, real, fake in ops:
        if schema is not None:
            name = f"wavenorm::{family.name}{suffix}"
            torch.library.define(name, schema, tags=_TAGS)
            torch.library.impl(name, "default", functools.partial(real, family))
            torch.library.register_fake(name, functools.partial(fake, family))


def forward(family: Family, inputs: Inputs, norm: Norm) -> dict[str, torch.Tensor]:
    """Call the forward op, and return its results by name."""
    op = getattr(torch.ops.wavenorm, family.name)
    results = op(*inputs[: op_fields(family.inputs)], *norm[: op_fields(family.norm)])
    return dict(zip(family.outputs, results if len(family.outputs) > 1 else [results], strict=True))


def backward(
    family: TrainableFamily, tensors: Named, request: Request, norm: Norm
) -> dict[str, torch.Tensor]:
    """Call the backward op, and return gradients by input name."""
    op = getattr(torch.ops.wavenorm, f"{family.name}_backward")
    arguments = [tensors.get(name) for name in family.backward_inputs]
    results = op(*arguments, list(request.needed), *request[1:], *norm[: op_fields(family.norm)])
    by_name = {**tensors, **dict(zip(_gradient_names(family, request), results, strict=False))}
    return {name: by_name[gradient] for name, gradient in request.gradients().items()}


def split_forward(family: Family, arguments: Sequence[Any]) -> tuple[Inputs, Norm]:
    """Sort the forward op's arguments into tensors and options."""
    count = op_fields(family.inputs)
    return family.inputs(*arguments[:count]), family.norm(*arguments[count:])


def _split_backward(
    family: TrainableFamily, arguments: Sequence[Any]
) -> tuple[dict[str, Any], Request, Norm]:
    needed, *others = arguments[len(family.backward_inputs) :]
    count = len(family.request._fields) - 1
    request = family.request(tuple(needed), *others[:count])
    return present(family.backward_inputs, arguments), request, family.norm(*others[count:])


def _gradient_names(family: TrainableFamily, request: Request) -> list[str]:
    """Name the backward op's results. A gradient that is one of its arguments is not among them."""
    return [
        name for name in dict.fromkeys(request.gradients().values()) if name not in family.backward_inputs
    ]


def _forward_results(family: Family, tensors: Mapping[str, torch.Tensor]) -> Any:
    """An op cannot return None, so an absent result is a tensor of no elements."""
    first = tensors[family.outputs[0]]
    results = tuple(tensors[name] if name in tensors else _nothing(first) for name in family.outputs)
    return results if len(results) > 1 else first


def _backward_results(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Inductor's C++ wrapper crashes on a list of one, so that gets a tensor of no elements after it."""
    return [*gradients, _nothing(gradients[0])] if len(gradients) == 1 else gradients


def _nothing(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0, dtype=torch.float32)


def _specs(tensors: Mapping[str, torch.Tensor]) -> dict[str, Spec]:
    return {name: spec_of(tensor) for name, tensor in tensors.items()}


def _forward(family: Family, *arguments: Any) -> Any:
    inputs, norm = split_forward(family, arguments)
    # A stored program may be loaded where the kernels cannot run.
    if not dispatch.disabled():
        executable = executables.forward(family, norm, True, *signatures(inputs))
        if not isinstance(executable, str):
            return _forward_results(family, executable.run(present(inputs._fields, inputs)))
        dispatch.report_fallback(executable, inputs.input.device.type)
    statistics = family.statistics(inputs, norm) if isinstance(family, TrainableFamily) else {}
    return _forward_results(family, {**family.reference(inputs, norm), **statistics})


def _forward_fake(family: Family, *arguments: Any) -> Any:
    inputs, norm = split_forward(family, arguments)
    outputs = family.forward_outputs(norm, _specs(present(inputs._fields, inputs)), True)
    return _forward_results(family, {name: spec.empty() for name, spec in outputs.items()})


def _backward(family: TrainableFamily, *arguments: Any) -> list[torch.Tensor]:
    tensors, request, norm = _split_backward(family, arguments)
    described = signatures(map(tensors.get, family.backward_inputs))
    executable = executables.backward(family, norm, request, *described)
    if isinstance(executable, str):
        raise FallbackError(f"{family.name}_backward was traced for the kernels, but {executable}")
    results = executable.run(tensors)
    return _backward_results([results[name] for name in _gradient_names(family, request)])


def _backward_fake(family: TrainableFamily, *arguments: Any) -> list[torch.Tensor]:
    tensors, request, norm = _split_backward(family, arguments)
    outputs = family.backward_outputs(norm, _specs(tensors), request)
    return _backward_results([outputs[name].empty() for name in _gradient_names(family, request)])
