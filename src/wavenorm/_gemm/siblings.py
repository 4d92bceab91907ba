"""Linear layers that read one tensor, as attention's three do. Its gradient is summed inside their GEMMs.

Autograd would store each layer's share, and then add the shares in kernels of their own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wavenorm._runtime.torch_private import replace_in_inductor, unsafe_view

_NAME = "wavenorm::_sum_of_products"


def linears(input: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
    """Return `linear(input, weight, bias)` for each weight and bias in turn. All have one dtype."""
    return _Linears.apply(input, *parameters)


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases, rows = parameters[::2], parameters[1::2], input.flatten(0, -2)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.shape = shape = input.shape
        # Autograd would not let the model write into a view that is made here.
        return tuple(
            unsafe_view(torch.nn.functional.linear(rows, weight, bias), (*shape[:-1], weight.shape[0]))
            for weight, bias in zip(weights, biases, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        input, *weights = ctx.saved_tensors
        needed, parameters = ctx.needs_input_grad, list[Tensor | None]()
        matrices = [None if grad is None else grad.flatten(0, -2) for grad in grads]
        for grad, of_weight, of_bias in zip(matrices, needed[1::2], needed[2::2], strict=True):
            parameters.append(grad.t().mm(input.flatten(0, -2)) if of_weight and grad is not None else None)
            parameters.append(grad.sum(0) if of_bias and grad is not None else None)
        pairs = [(grad, weight) for grad, weight in zip(matrices, weights, strict=True) if grad is not None]
        total = _input_gradient(*map(list, zip(*pairs, strict=True))).view(ctx.shape) if pairs else None
        return total, *parameters


def _input_gradient(grads: list[Tensor], weights: list[Tensor]) -> Tensor:
    # A graph that takes second derivatives needs steps that have them.
    if torch.is_grad_enabled():
        return functools.reduce(torch.add, map(torch.mm, grads, weights))
    return torch.ops.wavenorm._sum_of_products(grads, weights)


def _allocate(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])


def _sum_of_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    total = _allocate(lefts, rights)
    for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        # With a beta of 0, BLAS does not read what the memory held.
        total.addmm_(left, right, beta=1 if index else 0)
    return total


def products_site(_static: bool) -> Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]:
    """Return what Inductor's code calls for the operator. Its cache holds this path, so that must stay."""
    return _sum_of_products


def _fake(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    replace_in_inductor(torch.ops.wavenorm._sum_of_products.default, __name__, "products_site")
    return _allocate(lefts, rights)


# Traced step by step, each GEMM would first copy the sum so far.
torch.library.define(
    _NAME,
    "(Tensor[] lefts, Tensor[] rights) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
torch.library.impl(_NAME, "default", _sum_of_products)
torch.library.register_fake(_NAME, _fake)
