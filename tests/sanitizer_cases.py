"""Runs each regime forward and backward, for compute-sanitizer to watch."""

import torch
from support import BF16, REGIMES, leaf

import wavenorm as wn

EXTRA = [
    ((264, 1023), (1023,), {}),
    ((257, 16383), (16383,), {}),
    ((24, 16384), (16384,), {}),
    ((2, 270001), (270001,), {}),
]

for shape, normalized, options in [*REGIMES.values(), *EXTRA]:
    input, residual = leaf(*shape, dtype=BF16), leaf(*shape, dtype=BF16)
    weight, bias = leaf(*normalized, dtype=BF16), leaf(*normalized, dtype=BF16)
    output, _ = wn.add_layer_norm(input, residual, normalized, weight, bias, **options)
    grads = torch.autograd.grad(output, (input, weight, bias), torch.randn_like(output))
    assert all(grad.cpu().isfinite().all() for grad in grads)
print("ran every case")
