"""A patched module gives its original's results, whatever a trace would miss or assume."""

import builtins
import collections
import contextlib
import copy
import dataclasses
import functools
import logging
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, leaf, randn
from support.patterns import assert_same_outcome, outcome, rstd
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wavenorm as wn
from wavenorm._patch import replaced
from wavenorm._patch.guarded_trace import trace_call

each_mode = pytest.mark.parametrize("gradients", [True, False], ids=["training", "inference"])


def patched(forward, **attributes):
    module = type("Norm", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module, wn.patch(module)


def assert_original(module, *inputs):
    """Call twice, since a repeated call in inference takes the fast path."""
    for _ in range(2):
        assert_same_outcome([module(*inputs)], [replaced.original_class(module).forward(module, *inputs)])


class Doubling(nn.Identity):
    def __call__(self, x):
        return 2 * super().__call__(x)


class DoublingInside(nn.Identity):
    def _call_impl(self, x):
        return 2 * super()._call_impl(x)


@pytest.mark.parametrize("child", [Doubling, DoublingInside])
def test_a_child_with_a_call_of_its_own_is_skipped(child):
    module, report = patched(lambda self, x: self.act(x * rstd(x)), act=child())
    assert_original(module, randn(3, 24))
    assert report.skipped == {"": "self.act has a __call__ of its own"}


def test_a_childs_call_is_guarded(monkeypatch):
    kind = type("Plain", (nn.Identity,), {})
    module, report = patched(lambda self, x: self.act(x * rstd(x)), act=kind())
    assert_original(module, x := randn(3, 24))
    assert report.patched == [""]
    monkeypatch.setattr(kind, "__call__", lambda self, x: -x)
    assert_original(module, x)


@each_mode
@pytest.mark.parametrize(
    "same",
    [
        lambda a, b: a is b,
        lambda a, b: a is (b if b is not None else None),
        lambda a, b: id(a) == id(b),
        lambda a, b: builtins.id(a) == builtins.id(b),
        lambda a, b: len({a, b}) == 1,
    ],
    ids=["is", "conditional", "id", "builtins", "hash"],
)
def test_an_identity_test_sees_one_tensor_given_twice(same, gradients):
    def forward(self, x, residual):
        h = x if same(x, residual) else x + residual
        return h * rstd(h)

    (module, _), x, other = patched(forward), randn(3, 24), randn(3, 24)
    with torch.set_grad_enabled(gradients):
        for residual in (other, x, other):
            assert_original(module, x, residual)


@each_mode
def test_a_test_of_identity_leaves_other_calls_to_the_kernels(gradients):
    module, report = patched(lambda self, x, gate: x if gate is x else x * rstd(x) * F.silu(gate))
    with torch.set_grad_enabled(gradients):
        assert_original(module, x := randn(3, 24), randn(3, 24))
        assert report.patched == [""]
        assert_original(module, x, x)
    assert "same object twice" in report.skipped[""]


@pytest.mark.parametrize(
    "same", [lambda a, b: a is b, lambda a, b: a == b, lambda a, b: a in {b}], ids=["is", "equals", "hash"]
)
def test_a_comparison_of_children_is_skipped(same):
    act = nn.ReLU()
    module, report = patched(lambda self, x: x if same(self.a, self.b) else x * rstd(x), a=act, b=act)
    assert_original(module, randn(3, 24))
    assert list(report.skipped) == [""]


@each_mode
@pytest.mark.parametrize("weight_shape", [(), (4, 1, 1)], ids=["bare", "as GroupNorm"])
def test_a_literal_count_holds_for_one_size(weight_shape, gradients):
    def forward(self, x):
        gap = x - x.sum((2, 3), keepdim=True) / 9
        y = gap * torch.rsqrt(gap.square().sum((2, 3), keepdim=True) / 9 + 1e-5)
        return y * self.weight if weight_shape else y

    module, report = patched(forward, weight=nn.Parameter(randn(*weight_shape)))
    with torch.set_grad_enabled(gradients):
        assert_original(module, randn(2, 4, 3, 3))
        assert report.patched == [""]
        assert_original(module, randn(2, 4, 5, 5))


@each_mode
def test_the_default_dtype_is_guarded(gradients):
    module, report = patched(lambda self, x: (x * rstd(x)).to(torch.get_default_dtype()))
    x = randn(3, 24)
    with torch.set_grad_enabled(gradients), contextlib.ExitStack() as stack:
        assert_original(module, x)
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(BF16)
        assert_original(module, x)
    assert report.patched == [""]


def test_inference_mode_is_not_no_grad():
    module, _ = patched(lambda self, x: x * rstd(x) * (2.0 if torch.is_inference_mode_enabled() else 3.0))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_original(module, randn(3, 24))


def test_a_new_call_under_a_default_device_runs_the_kernels(launches):
    module, report = patched(lambda self, x: x * rstd(x))
    with DEVICE:
        assert_original(module, randn(3, 24, dtype=BF16))
    assert (report.patched, len(launches)) == ([""], 2)


@dataclasses.dataclass(slots=True)
class Slotted:
    eps: float = 1e-5


class Settings:
    eps = 1e-5


EPS, TABLE, SPACE, SLOTTED = 1e-5, {"eps": [1e-5]}, types.SimpleNamespace(eps=1e-5), Slotted()


def imports():
    import patch.test_guards

    return patch.test_guards.EPS


@each_mode
@pytest.mark.parametrize(
    ("read", "holder", "name"),
    [
        (lambda: EPS, sys.modules[__name__], "EPS"),
        (imports, sys.modules[__name__], "EPS"),
        (lambda: TABLE["eps"][0], TABLE, "eps"),
        (lambda: Settings.eps, Settings, "eps"),
        (lambda: SPACE.eps, SPACE, "eps"),
        (lambda: getattr(SPACE, "eps", 0.0), SPACE, "eps"),
        (lambda: SLOTTED.eps, SLOTTED, "eps"),
    ],
    ids=["global", "import", "dict", "class", "object", "getattr", "slot"],
)
def test_a_variable_outside_the_module_is_guarded(read, holder, name, gradients, monkeypatch):
    module, report = patched(lambda self, x: F.rms_norm(x, (24,), eps=read()))
    with torch.set_grad_enabled(gradients):
        assert_original(module, x := randn(3, 24))
        if holder is TABLE:
            monkeypatch.setitem(holder, name, [0.5])
        else:
            monkeypatch.setattr(holder, name, 0.5)
        assert_original(module, x)
    assert report.patched == [""]


def eps_of(settings):
    return settings.eps


class Readable(Settings):
    def read(self):
        return self.eps

    def __getitem__(self, _key):
        return self.eps


def from_getter(settings):
    def get():
        return settings

    return lambda: get().eps


# Each takes an object, and gives a function that reads its `eps`.
ROUTES = {
    "shadowed default": lambda settings: lambda: settings.eps,
    "getter": from_getter,
    "helper": lambda settings: lambda: eps_of(settings),
    "bound method": lambda settings: settings.read,
    "partial": lambda settings: functools.partial(eps_of, settings),
    "item": lambda settings: lambda: settings[0],
    "vars": lambda settings: lambda: vars(settings).get("eps", 1e-5),
    "method of a dict": lambda settings: functools.partial(vars(settings).get, "eps", 1e-5),
}


@each_mode
@pytest.mark.parametrize("route", ROUTES)
def test_an_object_that_is_reached_indirectly_is_guarded(route, gradients):
    read = ROUTES[route](settings := Readable())
    module, report = patched(lambda self, x: F.rms_norm(x, (24,), eps=read()))
    with torch.set_grad_enabled(gradients):
        assert_original(module, x := randn(3, 24))
        settings.eps = 0.5
        assert_original(module, x)
    assert report.patched == [""]


@pytest.mark.parametrize("holder", [types.SimpleNamespace(), type("Empty", (), {}), lambda: None])
def test_an_absent_attribute_is_guarded(holder, monkeypatch):
    module, report = patched(lambda self, x: F.rms_norm(x, (24,), eps=getattr(holder, "eps", 1e-5)))
    assert_original(module, x := randn(3, 24))
    monkeypatch.setattr(holder, "eps", 0.5, raising=False)
    assert_original(module, x)
    assert report.patched == [""]


def test_the_module_is_guarded_under_another_name():
    module, _ = patched(lambda self, x: F.rms_norm(x, (24,), eps=alias.eps), eps=1e-5)
    alias, x = module, randn(3, 24)
    for module.eps in (1e-5, 0.5):
        assert_original(module, x)


@each_mode
@pytest.mark.parametrize("name", ["__code__", "__defaults__", "__kwdefaults__"])
def test_a_function_that_is_reloaded_in_place_is_guarded(name, gradients):
    def norm(x, eps=1e-5, *, offset=0.0):
        return F.rms_norm(x, (24,), eps=eps + offset)

    def reloaded(x, eps=0.5, *, offset=0.5):
        return F.layer_norm(x, (24,), eps=eps + offset)

    module, report = patched(lambda self, x: norm(x))
    with torch.set_grad_enabled(gradients):
        assert_original(module, x := randn(3, 24))
        setattr(norm, name, getattr(reloaded, name))
        assert_original(module, x)
    assert report.patched == [""]


def either_axis(self, x, scale):
    y = F.rms_norm(x, (24,))
    try:
        return y * (1 + scale)
    except RuntimeError:
        return y * (1 + scale[:, None])


def unscaled_if_need_be(self, x, scale):
    y = F.rms_norm(x, (24,))
    with contextlib.suppress(RuntimeError):
        y = y * (1 + scale)
    return y


@pytest.mark.parametrize("forward", [either_axis, unscaled_if_need_be])
@pytest.mark.parametrize("batches", [(3, 5), (5, 3)])
def test_an_error_that_the_module_catches_is_still_caught(forward, batches):
    module, _ = patched(forward)
    for batch in batches:
        assert_original(module, randn(batch, 3, 24), randn(batch, 24))


def test_a_module_that_logs_is_patched():
    def forward(self, x):
        if x.dim() > 5:
            LOGGER.warning("many axes")
        return x * rstd(x)

    assert patched(forward)[1].patched == [""]


def test_a_compiled_child_stays_compiled():
    module, report = patched(lambda self, x: self.act(x * rstd(x)), act=nn.Identity())
    module.act._compiled_call_impl = torch.neg
    assert_original(module, randn(3, 24))
    assert report.skipped == {"": "self.act is compiled"}


def test_a_hook_on_a_returned_sum_sees_only_the_sums_own_gradient():
    module, report = patched(lambda self, x, residual: (F.rms_norm(h := x + residual, (24,)), h))
    x, seen = leaf(3, 24), []
    output, total = module(x, randn(3, 24))
    total.register_hook(seen.append)
    (output.sin() + total).sum().backward()
    assert report.patched == [""]
    assert torch.equal(seen[0], torch.ones_like(x))
    assert not torch.equal(x.grad, seen[0])


def test_a_variable_that_keeps_changing_is_not_traced_for_ever(monkeypatch):
    eps, x, traces = 1.0, randn(2, 3, 24), []
    module, report = patched(lambda self, x: F.rms_norm(x, (24,), eps=eps))
    monkeypatch.setattr(replaced, "trace_call", lambda *given: traces.append(given) or trace_call(*given))
    for eps in map(float, range(2, 22)):
        torch.testing.assert_close(module(x), F.rms_norm(x, (24,), eps=eps))
    assert 0 < len(traces) <= 8
    assert "keeps changing" in report.skipped[""]


ARRAY, QUEUE, ACT = np.ones(1), collections.deque([1.0]), nn.LeakyReLU()
EVENT, LOGGER = threading.Event(), logging.getLogger(__name__)
CACHED, WEAK = functools.cache(Settings), weakref.ref(Settings)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y * float(ARRAY[0]),
        lambda y: y * QUEUE[0],
        lambda y: ACT(y),
        lambda y: y * globals()["EPS"],
        lambda y: y if torch.get_float32_matmul_precision() == "highest" else -y,
        lambda y: y * CACHED().eps,
        lambda y: y * WEAK().eps,
        lambda y: -y if EVENT.is_set() else y,
        lambda y: -y if LOGGER.isEnabledFor(logging.DEBUG) else y,
        lambda y: -y if torch._dynamo.config.verbose else y,
        lambda y: -y if torch.initial_seed() == 5 else y,
        lambda y: -y if os.getpid() == 5 else y,
    ],
    ids=[
        *("array", "deque", "module", "globals", "setting", "cache"),
        *("weak", "event", "logger", "config", "seed", "os"),
    ],
)
def test_a_module_that_reads_unguarded_state_is_skipped(finish):
    _, report = patched(lambda self, x: finish(x * rstd(x)))
    assert list(report.skipped) == [""]


def test_a_global_that_only_shares_an_attributes_name_does_not_count():
    _, report = patched(lambda self, x: self.ACT(x * rstd(x)), ACT=nn.ReLU())
    assert report.patched == [""]


@each_mode
def test_a_guard_tells_equal_values_of_other_types_apart(gradients):
    module, _ = patched(
        lambda self, x: x * rstd(x) if self.flag is True else F.layer_norm(x, (24,)), flag=True
    )
    with torch.set_grad_enabled(gradients):
        for module.flag in (True, 1):
            assert_original(module, randn(3, 24))


def reversing(step):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: step(x))
        backward = staticmethod(lambda ctx, grad: -grad)

    return Reverse.apply


class Halved(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        return function(*args, **(kwargs or {})) / 2


def under(context):
    def normalize(x):
        with context():
            return x * rstd(x)

    return normalize


AROUND = {
    "clone": reversing(torch.enable_grad()(torch.clone)),
    "view": reversing(lambda x: x.view_as(x)),
    "itself": reversing(lambda x: x),
}
HIDDEN = {
    **{f"{name} before": lambda x, f=f: F.rms_norm(f(x), (24,)) for name, f in AROUND.items()},
    **{f"{name} after": lambda x, f=f: f(F.rms_norm(x, (24,))) for name, f in AROUND.items()},
    "whole": reversing(torch.enable_grad()(lambda x: x * rstd(x))),
    "saved tensors": under(lambda: torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone)),
    "dispatch mode": under(Halved),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_backward_pass_or_a_mode_of_its_own_stays(name):
    function, tensors = HIDDEN[name], {"x": leaf(3, 24)}
    module, report = patched(lambda self, x: function(x))
    assert_same_outcome(outcome(module, tensors), outcome(lambda x: function(x), tensors))
    assert list(report.skipped) == [""]


def test_an_argument_that_is_changed_in_place_may_be_another_too():
    module, _ = patched(lambda self, x, gate: F.rms_norm(x.mul_(2), (24,)) * F.silu(gate))
    x = randn(3, 24)
    expected = F.rms_norm(2 * x, (24,)) * F.silu(2 * x)
    torch.testing.assert_close(module(x, x), expected)


def calls_made(function):
    """Count the calls of wavenorm's own functions."""
    count = 0

    def tally(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_globals.get("__name__", "").startswith("wavenorm.")

    sys.setprofile(tally)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def with_steps(count):
    def forward(self, x):
        y = self.weight * F.rms_norm(x, (24,))
        for _ in range(count):
            y = y * y.tanh()
        return y

    return lambda: patched(forward, weight=nn.Parameter(randn(24)))


def with_depth(count):
    model = nn.Identity()
    for _ in range(4 * count):
        model = nn.Sequential(copy.copy(ACT), model)
    return lambda: wn.patch(model)


@pytest.mark.parametrize("make", [with_steps, with_depth])
def test_patching_takes_work_in_proportion_to_the_model(make):
    small, large = (calls_made(make(count)) for count in (6, 18))
    assert 0 < large <= 3.2 * small
