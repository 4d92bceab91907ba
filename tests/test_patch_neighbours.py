"""`wavenorm.patch` beside overrides, wrappers and modules that are not norms."""

import random

import pytest
import torch
from spellings import rstd
from support import DEVICE, randn
from torch import nn
from torch.nn.utils import parametrize

import wavenorm as wn


@pytest.fixture
def norm_class():
    class Norm(nn.Module):
        factor = property(lambda self: 1.0)

        def normalize(self, x):
            return x * rstd(x)

        def forward(self, x):
            return self.normalize(x) * self.factor

    return Norm


@pytest.mark.parametrize("gradients", [True, False])
def test_an_overridden_method_or_property_needs_another_proof(norm_class, gradients):
    plain, overridden, x = norm_class(), norm_class(), randn(3, 24)
    overridden.normalize = torch.neg
    wn.patch(nn.ModuleList([plain, overridden]))
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(plain(x), x * rstd(x))
        assert torch.equal(overridden(x), -x)
        norm_class.factor = property(lambda self: 3.0)
        torch.testing.assert_close(plain(x), 3 * x * rstd(x))
        norm_class.normalize = lambda self, x: x + 1
        assert torch.equal(plain(x), (x + 1) * 3)


def test_no_hook_learns_of_a_subclass():
    registry = {}

    class Registered(nn.Module):
        def __init_subclass__(cls, name):
            registry[name] = cls

    class Norm(Registered, name="norm"):
        def forward(self, x):
            return x * rstd(x)

    assert wn.patch(Norm()).patched == [""]
    assert registry == {"norm": Norm}


def test_a_norm_that_draws_random_numbers_is_skipped_and_moves_no_generator():
    class Norm(nn.Module):
        def forward(self, x):
            return x * rstd(x) * random.uniform(1, 2)

    state = random.getstate()
    assert wn.patch(Norm()).skipped == {"": "it draws random numbers"}
    assert random.getstate() == state


def test_a_scripted_child_is_left_alone():
    model = nn.Sequential(torch.jit.script(nn.LayerNorm(4)), nn.LayerNorm(4))
    assert wn.patch(model).patched == ["1"]


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerates_hooks(hook_first, launches):
    hooks = pytest.importorskip("accelerate.hooks")
    module, x = nn.LayerNorm(24, device=DEVICE), randn(3, 24)
    if hook_first:
        hooks.add_hook_to_module(module, hooks.ModelHook())
    report = wn.patch(module)
    if not hook_first:
        hooks.add_hook_to_module(module, hooks.ModelHook())
    module(x)
    assert (report.patched, len(launches)) == ([""], 1)
    wn.unpatch(module)
    module(x)
    assert (report.patched, len(launches)) == ([], 1)


def test_unpatching_a_norm_that_was_parametrized_since(launches):
    module = nn.LayerNorm(24, device=DEVICE)
    wn.patch(module)
    parametrize.register_parametrization(module, "weight", nn.Softplus())
    wn.unpatch(module)
    module(randn(3, 24))
    assert launches == []


@pytest.mark.parametrize(
    "make", [nn.BatchNorm1d, nn.InstanceNorm1d, nn.LayerNorm, nn.RMSNorm, lambda size: nn.GroupNorm(2, size)]
)
def test_a_transposed_input_gives_the_originals_strides(make):
    module, x = make(8).to(DEVICE), randn(3, 8, 8).transpose(1, 2)
    expected = module(x)
    wn.patch(module)
    torch.testing.assert_close(module(x), expected, check_stride=True)
