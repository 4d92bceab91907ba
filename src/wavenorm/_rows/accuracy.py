"""What the accuracy rule needs to know about a row norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from wavenorm._magnitudes import largest
from wavenorm._rows import reference
from wavenorm._rows.norm import Inputs, RowNorm


def in_float64(inputs: Inputs[torch.Tensor], norm: RowNorm) -> tuple[Inputs[torch.Tensor], RowNorm]:
    """Return the same call in float64. Rounding the sum is part of its meaning, so that stays."""
    wide_norm = norm._replace(rounding=None, sum_dtype=torch.float64, out_dtype=torch.float64)
    with torch.no_grad():
        wide: list[Any] = [None if tensor is None else tensor.detach().double() for tensor in inputs]
        wide[0] = wide[0] + (reference.summed(inputs, norm) - reference.summed(Inputs(*wide), wide_norm))
    return Inputs(*wide), wide_norm


@torch.no_grad()
def term_sizes(
    inputs: Inputs[torch.Tensor], norm: RowNorm, grads: Sequence[torch.Tensor]
) -> dict[str, float]:
    """Return the size of the largest terms that go into each result."""
    statistics = reference.statistics(inputs, norm)
    rstd = statistics["rstd"]
    conditioning = largest(statistics["mean"] * rstd) if norm.centred else 0.0
    bare = norm._replace(weight_offset=0.0, rounding=None, activation=None, out_dtype=torch.float32)
    x = (
        1
        + conditioning
        + largest(reference.row_norm(inputs._replace(weight=None, bias=None), bare)["output"])
    )
    scale = 1.0 if inputs.weight is None else largest(inputs.weight.float() + norm.weight_offset)
    output = x * scale + largest(inputs.bias)
    # An activation's slope inherits the error of its argument.
    grad = largest(grads[0]) * (1 + output if norm.activation else 1)
    grad_h = largest(rstd) * grad * scale * x + sum(map(largest, grads[1:]))
    rows = math.sqrt(rstd.numel())
    return {
        "output": output + bool(norm.activation),
        "sum": largest(inputs.input) * 2**-24,
        "grad_input": grad_h,
        "grad_residual": grad_h,
        "grad_weight": rows * grad * x,
        "grad_bias": rows * grad,
        "grad_input_bias": rows * grad_h,
    }
