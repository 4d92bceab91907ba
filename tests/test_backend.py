"""`torch.compile(backend="wavenorm")` and `wavenorm.explain`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from spellings import assert_same_outcome, outcome, rstd
from support import BF16, DEVICE, channels_last, leaf, need_true_group_norm_strides, randn, rewritten
from torch import nn
from torch.utils.checkpoint import checkpoint

import wavenorm as wn
from wavenorm._routing import ops

ALWAYS = {"fuse": "always"}


class Block(nn.Module):
    """A convolution, GroupNorm and SiLU, and then the end of a ResNet block with its shortcut's norm."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, bias=False)
        self.group, self.batch, self.shortcut = nn.GroupNorm(2, 8), nn.BatchNorm2d(8), nn.BatchNorm2d(8)

    def forward(self, x):
        out = self.batch(self.second(F.dropout(F.silu(self.group(self.first(x))), 0.0)))
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def whats(decisions):
    return [each.what for each in decisions if each.fused]


def test_the_named_backend_trains_a_block_through_inductor(launches):
    model, x = Block().to(DEVICE, memory_format=torch.channels_last), channels_last(leaf(3, 8, 4, 4))
    twin = copy.deepcopy(model)
    compiled = torch.compile(
        model, backend="wavenorm", options={**ALWAYS, "mode": "default", "max_fusion_size": 32}
    )
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual, expected = (outcome(each, {"x": x}, [x, *each.parameters()]) for each in (compiled, twin))
    assert len(launches) == 6
    assert actual[0].stride() == expected[0].stride()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_disk_cache_keeps_no_backward_pass_of_another_release(monkeypatch):
    def gradient():
        torch.compiler.reset()
        compiled = torch.compile(lambda x: F.rms_norm(x, (8,)), backend="wavenorm", options=ALWAYS)
        return outcome(compiled, {"x": x})[1]

    x, backward = leaf(4, 8), ops.backward
    before = gradient()
    monkeypatch.setattr(
        ops, "backward", lambda family, tensors, *rest: backward(family, _swapped(tensors), *rest)
    )
    assert not torch.allclose(gradient(), before)


def _swapped(tensors):
    return {**tensors, "grad_output": tensors["input"]}


def test_explain_names_each_module_and_its_neighbours():
    report = wn.explain(Block().to(DEVICE), (randn(3, 8, 4, 4),), options=ALWAYS)
    assert [(each.where, each.what) for each in report.decisions] == [
        ("group", "GroupNorm + input_bias + silu"),
        ("batch", "BatchNorm + post_residual + relu"),
        ("shortcut", "BatchNorm"),
    ]
    assert str(report).splitlines()[3].split()[:3] == ["shortcut", "BatchNorm", "yes"]
    assert (
        str(wn.explain(torch.sin, (randn(2),)))
        == "No norm or matrix product was found in the code that Dynamo compiles."
    )


def test_by_default_a_small_norm_stays_with_inductor_and_says_so():
    (decision,) = wn.explain(nn.LayerNorm(8, device=DEVICE), (randn(2, 8),)).decisions
    assert not decision.fused
    assert "Inductor" in decision.reason


@pytest.mark.parametrize(
    ("shape", "bias", "reason"),
    [
        ((64, 784, 96), False, "backward pass is slower"),
        ((64, 28, 28, 96), False, "would transpose the input"),
        ((64, 784, 96), True, "fuses the step before it"),
    ],
)
def test_by_default_a_row_norm_after_a_convolution_is_taken_only_if_nothing_is_copied(shape, bias, reason):
    convolution = nn.Conv2d(96, 96, 1, bias=bias, device="meta")

    def function(image):
        return F.layer_norm(convolution(image).permute(0, 2, 3, 1).view(shape), (96,))

    image = torch.empty(64, 28, 28, 96, device="meta").permute(0, 3, 1, 2)
    (decision,) = wn.explain(function, (image,), target="sm_90").decisions
    assert reason in decision.reason
    assert decision.fused == ("slower" in reason)


def test_a_residual_stream_keeps_its_other_users():
    def function(x, g, w):
        total = x + (g + w)
        return F.rms_norm(total, (24,), w) @ w + total.sum(-1), total

    tensors = {"x": leaf(5, 24), "g": leaf(5, 24), "w": leaf(24)}
    compiled, decisions = rewritten(function)
    assert_same_outcome(outcome(compiled, tensors), outcome(function, tensors))
    assert whats(decisions) == ["RMSNorm + input_bias + residual"]


@pytest.mark.parametrize("after", [torch.add, lambda y, h: y * h.sigmoid()], ids=["residual", "gate"])
def test_a_sum_that_is_also_a_later_operand(after):
    def function(x, g):
        return after(F.layer_norm(h := x + g, (24,)), h)

    tensors = {"x": leaf(5, 24), "g": leaf(5, 24)}
    compiled, decisions = rewritten(function)
    assert_same_outcome(outcome(compiled, tensors), outcome(function, tensors))
    assert len(whats(decisions)) == 1


def quantizes(x, smooth):
    y = F.rms_norm(x, (24,)) * 2 if smooth is None else F.silu(F.rms_norm(x, (24,))) * smooth
    scale = y.abs().amax(-1, keepdim=True) / 127
    return (y / scale).round().to(torch.int8), scale


def test_explain_runs_a_fused_quantizer():
    (decision,) = wn.explain(quantizes, (randn(5, 24), None), options=ALWAYS).decisions
    assert (decision.what, decision.fused) == ("RMSNorm + quantization", True)


def test_a_learned_smoothing_scale_keeps_its_gradient():
    tensors = {"x": randn(5, 24), "smooth": leaf(24)}
    compiled, _ = rewritten(quantizes)
    torch.testing.assert_close(outcome(compiled, tensors)[1:], outcome(quantizes, tensors)[1:])


def changes_the_input(x, g):
    scale = rstd(x)
    x.mul_(2)
    return x * scale


def changes_a_term_through_a_view(x, g):
    total = x + g
    g[0] = 5
    return F.rms_norm(total, (24,))


def changes_the_sum(x, g):
    total = x + g
    total.t()[0].zero_()
    return F.layer_norm(total, (24,)), total


def adds_into_an_input(x, g):
    g += F.layer_norm(x, (24,))
    return g


def normalizes_in_place(x, g):
    return x.float().mul_(rstd(x))


def sums_into_an_input(x, g):
    x += g
    return F.layer_norm(x, (24,))


def changes_the_input_before_the_last_step(x, g):
    y = F.layer_norm(x, (24,))
    torch.add(g, 1, out=x)
    return F.relu(y)


def uses_the_sum_first(x, g):
    total = x + g
    return total.sin(), F.layer_norm(total, (24,))


def returns_the_statistics(x, g):
    scale = rstd(x)
    return x * scale, scale


def transposes_in_place(x, g):
    y = F.layer_norm(x.clone(), (24,))
    return y.t_() + 1


@pytest.mark.parametrize(
    "function",
    [
        changes_the_input,
        changes_a_term_through_a_view,
        changes_the_sum,
        adds_into_an_input,
        normalizes_in_place,
        sums_into_an_input,
        changes_the_input_before_the_last_step,
        uses_the_sum_first,
        returns_the_statistics,
        transposes_in_place,
    ],
)
def test_mutations_and_other_users_see_what_they_did(function):
    ours = randn(5, 24), randn(5, 24)
    theirs = copy.deepcopy(ours)
    compiled, decisions = rewritten(function)
    torch.testing.assert_close((compiled(*ours), ours), (function(*theirs), theirs))
    assert len(decisions) == 1


def test_steps_without_gradients_stay_without():
    def function(x):
        with torch.no_grad():
            scale = rstd(x)
        return x * scale

    tensors = {"x": leaf(5, 24)}
    assert_same_outcome(outcome(rewritten(function)[0], tensors), outcome(function, tensors))


@pytest.mark.parametrize("last", [False, True])
def test_outputs_keep_their_strides(last):
    def function(x):
        return F.group_norm(x, 2), x * rstd(x, 1), F.layer_norm(x, (4,)), F.instance_norm(x)

    if last:
        need_true_group_norm_strides()
    x = channels_last(randn(2, 8, 3, 4)) if last else randn(2, 8, 3, 4)
    compiled, decisions = rewritten(function)
    assert [each.stride() for each in compiled(x)] == [each.stride() for each in function(x)]
    assert len(whats(decisions)) == 4


def test_dynamic_shapes_compile_once_and_a_new_eps_counts():
    class Llama(nn.Module):
        eps = 1e-6

        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    model = Llama()
    model.eps = 1e-5
    compiled, decisions = rewritten(model, dynamic=True)
    for rows in (3, 9, 17):
        x = randn(2, rows, 24)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(decisions) == 1
    model.eps = 0.5
    torch.testing.assert_close(compiled(x), model(x))


def test_autocast_keeps_every_dtype():
    model = nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 24), nn.RMSNorm(24)).to(DEVICE)
    tensors = {"input": leaf(5, 24)}
    compiled, decisions = rewritten(model)
    with torch.autocast(DEVICE.type, BF16):
        actual, expected = outcome(compiled, tensors), outcome(model, tensors)
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    assert_same_outcome([each.to(BF16) for each in actual], [each.to(BF16) for each in expected])
    assert len(whats(decisions)) == 2


def test_a_checkpointed_region_is_rewritten():
    def function(x, w):
        return checkpoint(lambda x, w: F.silu(F.rms_norm(x, (24,), w)).sin(), x, w, use_reentrant=False)

    tensors = {"x": leaf(5, 24), "w": leaf(24)}
    compiled, decisions = rewritten(function)
    assert_same_outcome(outcome(compiled, tensors), outcome(function, tensors))
    assert whats(decisions) == ["RMSNorm + silu"]


def test_a_patched_model_compiles_as_its_original_does():
    model, x = Block().to(DEVICE), randn(3, 8, 4, 4)
    before = wn.explain(model, (x,), options=ALWAYS)
    wn.patch(model)
    assert wn.explain(model, (x,), options=ALWAYS) == before


@pytest.mark.parametrize(
    ("options", "message"), [({"fuse": "never"}, "fuse must be"), ({"fusion": 1}, "but got 'fusion'")]
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        wn.explain(torch.sin, (randn(2),), options=options)


@pytest.mark.gpu
def test_reduce_overhead_mode_replays_a_graph():
    model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 1))
    model = model.to(DEVICE, BF16, memory_format=torch.channels_last)
    compiled = torch.compile(model, backend=wn.backend, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = channels_last(randn(4, 64, 128, 128, dtype=BF16))
            assert_same_outcome([compiled(x)], [model(x)])
        assert whats(wn.explain(model, (x,)).decisions) == ["GroupNorm + input_bias + silu"]
