"""The one accuracy rule, which the tests and `wavenorm bench` both apply.

Against float64, a result's largest error may be 1.5 times that of plain PyTorch in the same dtypes
on the same device, plus a floor for float32 arithmetic. docs/numerics.md explains the floor.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from wavenorm._rows import reference
from wavenorm._rows.functional import bind
from wavenorm._rows.norm import Inputs, RowNorm

_SLACK = 1.5
_FLOOR = 2 * torch.finfo(torch.float32).eps


@dataclasses.dataclass(frozen=True)
class Finding:
    """The largest error in one output or gradient, and the most that the rule allows."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        """Whether the error is allowed. A NaN is not."""
        return self.error <= self.allowed


def compare(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    grads: Sequence[torch.Tensor] | None = None,
) -> list[Finding]:
    """Make a call, and judge its outputs and the gradient of each input that requires one.

    Args:
        function: A public row norm.
        args: Its arguments.
        kwargs: Its keyword arguments.
        grads: The gradients of its outputs. By default they are random.
    """
    inputs, norm = bind(function, args, kwargs)
    result = function(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    grads = [torch.randn_like(output) for output in outputs] if grads is None else grads

    actual = _results(inputs, outputs, grads)
    plain = _results(inputs, reference.row_norm(inputs, norm), grads)
    wide, wide_norm = _in_float64(inputs, norm)
    exact = _results(wide, reference.row_norm(wide, wide_norm), grads)
    floors = _floors(inputs, norm, grads)

    def error(results: Mapping[str, torch.Tensor], name: str) -> float:
        return _largest(results[name].double() - exact[name])

    return [Finding(name, error(actual, name), _SLACK * error(plain, name) + floors[name]) for name in exact]


def _results(
    inputs: Inputs[torch.Tensor], outputs: Sequence[torch.Tensor | None], grads: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    given = [output for output in outputs if output is not None]
    results = {name: output.detach() for name, output in zip(("output", "sum"), given, strict=False)}
    leaves = {f"grad_{name}": tensor for name, tensor in inputs.present().items() if tensor.requires_grad}
    pairs = [
        (output, grad.to(output.dtype))
        for output, grad in zip(given, grads, strict=True)
        if output.requires_grad
    ]
    if leaves:
        found = torch.autograd.grad(
            [pair[0] for pair in pairs], list(leaves.values()), [pair[1] for pair in pairs]
        )
        results.update(zip(leaves, found, strict=True))
    return results


def _in_float64(inputs: Inputs[torch.Tensor], norm: RowNorm) -> tuple[Inputs[torch.Tensor], RowNorm]:
    """Return the same call in float64. Rounding the sum is part of its meaning, so that stays."""
    wide_norm = norm._replace(rounding=None, sum_dtype=torch.float64, out_dtype=torch.float64)
    with torch.no_grad():
        wide: list[Any] = [None if tensor is None else tensor.detach().double() for tensor in inputs]
        wide[0] = wide[0] + (reference.summed(inputs, norm) - reference.summed(Inputs(*wide), wide_norm))
    for tensor, original in zip(wide, inputs, strict=True):
        if original is not None:
            tensor.requires_grad_(original.requires_grad)
    return Inputs(*wide), wide_norm


@torch.no_grad()
def _floors(inputs: Inputs[torch.Tensor], norm: RowNorm, grads: Sequence[torch.Tensor]) -> dict[str, float]:
    """Return a few float32 roundings of the largest terms that go into each result."""
    statistics = reference.statistics(inputs, norm)
    rstd = statistics["rstd"]
    conditioning = _largest(statistics["mean"] * rstd) if norm.centred else 0.0
    bare = norm._replace(weight_offset=0.0, rounding=None, activation=None, out_dtype=torch.float32)
    x = 1 + conditioning + _largest(reference.row_norm(inputs._replace(weight=None, bias=None), bare)[0])
    scale = 1.0 if inputs.weight is None else _largest(inputs.weight.float() + norm.weight_offset)
    output = x * scale + (0.0 if inputs.bias is None else _largest(inputs.bias))
    # An activation's slope inherits the error of its argument.
    grad = _largest(grads[0]) * (1 + output if norm.activation else 1)
    grad_h = _largest(rstd) * grad * scale * x + sum(map(_largest, grads[1:]))
    rows = math.sqrt(rstd.numel())
    sizes = {
        "output": output + bool(norm.activation),
        "sum": _largest(inputs.input) * 2**-24,
        "grad_input": grad_h,
        "grad_residual": grad_h,
        "grad_weight": rows * grad * x,
        "grad_bias": rows * grad,
        "grad_input_bias": rows * grad_h,
    }
    return {name: _FLOOR * size for name, size in sizes.items()}


def _largest(tensor: torch.Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
