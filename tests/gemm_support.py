"""Helpers for the tests of fused products."""

import torch
from support import DEVICE, F32, randn, rewritten
from torch.utils import _pytree as pytree


def codes(*shape, dtype=torch.int8):
    if dtype.is_floating_point:
        return randn(*shape).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, 128, shape, device=DEVICE, dtype=dtype)


def assert_as_accurate(actual, plain, exact):
    """Apply the accuracy rule. Its floor allows for a long sum whose terms cancel."""
    assert (actual.dtype, actual.shape) == (plain.dtype, plain.shape)
    if actual.numel():
        ours, theirs = ((each.double() - exact).abs().max().item() for each in (actual, plain))
        assert ours <= 1.5 * theirs + 16 * torch.finfo(F32).eps * exact.abs().max().item()


def in_float64(tensors):
    return [each.double() if each.is_floating_point() else each for each in tensors]


@torch.no_grad()
def check_rewritten(function, *tensors, **options):
    """Hold a rewritten function to the accuracy rule, and return the decisions."""
    compiled, decisions = rewritten(function, **options)
    ours, theirs, wide = (
        [each.clone() for each in tensors],
        [each.clone() for each in tensors],
        in_float64(tensors),
    )
    results = compiled(*ours), function(*theirs), function(*(each.clone() for each in wide))
    for actual, plain, exact in zip(*map(pytree.tree_leaves, results), strict=True):
        assert_as_accurate(actual, plain, exact)
        assert actual.stride() == plain.stride() or 1 in actual.shape
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    return decisions
