"""Linear layers that read one norm's result, whose GEMMs sum its gradient."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, leaf, randn, rewritten
from support.patterns import assert_same_outcome, outcome
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import wavenorm as wn
from wavenorm._rewrite.gemms import siblings


@pytest.fixture
def joined(monkeypatch):
    """A list that gets the number of layers in each call that the pass writes."""
    counts, join = [], siblings._join
    monkeypatch.setattr(siblings, "_join", lambda layers: counts.append(len(layers)) or join(layers))
    return counts


def operands():
    return {"x": leaf(2, 3, 16), "first": leaf(8, 16), "second": leaf(24, 16), "bias": leaf(24)}


def norm(x):
    return F.layer_norm(x, (16,))


def three(x, first, second, bias):
    hidden = norm(x)
    return F.linear(hidden, first), F.linear(hidden, second, bias), F.linear(hidden, first).sin()


def changed_in_place(x, first, second, bias):
    hidden = norm(x)
    return F.linear(hidden, first).mul_(2), F.linear(hidden, second, bias).relu_()


def one_without_a_gradient(x, first, second, bias):
    hidden = norm(x)
    return F.linear(hidden, first) * F.linear(hidden, second, bias).detach()[..., :8] + second.sum() + bias[0]


def checkpointed(**tensors):
    return checkpoint(three, *tensors.values(), use_reentrant=False)


def with_a_later_weight(x, first, second, bias):
    output = F.linear(hidden := norm(x), first)
    return output, F.linear(hidden, second * output.detach().amax(), bias)


def with_a_write_between(x, first, second, bias):
    weight = second.clone()
    output = F.linear(hidden := norm(x), first)
    weight.mul_(2)
    return output, F.linear(hidden, weight, bias)


def with_a_layer_between(x, first, second, bias):
    hidden = norm(x)
    return F.linear(F.linear(hidden, first), first.T), F.linear(hidden, second, bias)


def partly_under_autocast(x, first, second, bias):
    output = F.linear(hidden := norm(x), first)
    with torch.autocast(x.device.type, BF16):
        return output, F.linear(hidden, second, bias)


def in_a_transform(x, first, second, bias):
    hidden = norm(x)
    return torch.vmap(lambda each: each * F.linear(hidden, first) * F.linear(hidden, second)[..., :8])(bias)


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (three, [3]),
        (changed_in_place, [2]),
        (one_without_a_gradient, [2]),
        (checkpointed, [3]),
        (with_a_later_weight, []),
        (with_a_write_between, []),
        (with_a_layer_between, []),
        (partly_under_autocast, []),
        (in_a_transform, []),
    ],
)
def test_layers_are_joined_where_that_changes_nothing(function, counts, joined):
    compiled, tensors = rewritten(function)[0], operands()
    assert_same_outcome(outcome(compiled, tensors), outcome(function, tensors))
    assert joined == counts


def test_frozen_weights_and_autocast(joined):
    tensors = operands() | {"first": randn(8, 16)}
    with torch.autocast(DEVICE.type, BF16):
        assert_same_outcome(outcome(rewritten(three)[0], tensors), outcome(three, tensors))
    assert joined == [3]


def test_joined_layers_have_second_derivatives():
    assert torch.autograd.gradgradcheck(
        lambda x, first, second, bias: siblings.linears(x, first, None, second, bias),
        [each.detach().double().requires_grad_() for each in operands().values()],
        fast_mode=True,
    )


def test_inductor_calls_the_sum_of_products_directly_at_any_size():
    torch.compiler.reset()
    compiled = torch.compile(three, backend=wn.backend, options={"fuse": "always"}, dynamic=True)
    actual, (_, backward) = run_and_get_code(outcome, compiled, tensors := operands())
    assert_same_outcome(actual, outcome(three, tensors))
    assert "= products_site_" in backward
    tensors["x"] = leaf(5, 7, 16)
    assert_same_outcome(outcome(compiled, tensors), outcome(three, tensors))
