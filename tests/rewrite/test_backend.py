"""`torch.compile(backend="wavenorm")` and `wavenorm.explain`."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, channels_last, leaf, need_true_group_norm_strides, randn, rewritten
from support.patterns import assert_same_outcome, outcome, rstd
from torch import nn
from torch.utils.checkpoint import checkpoint

import wavenorm as wn
from wavenorm._dispatch import traced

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

    x, backward = leaf(4, 8), traced.backward
    before = gradient()
    monkeypatch.setattr(
        traced, "backward", lambda family, tensors, *rest: backward(family, _swapped(tensors), *rest)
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
    assert str(report).splitlines()[::4] == ["3 of 3 fused", "  shortcut: BatchNorm"]
    nothing = wn.explain(torch.sin, (randn(2),))
    assert (
        str(nothing)
        == "No norm or GEMM was found in the code that Dynamo compiles. For wavenorm's own, use plan()."
    )


def test_explain_groups_repeated_layers_and_fits_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(1024), nn.Linear(1024, 1024)) for _ in range(3)))
    lines = str(
        wn.explain(model.to("meta"), (torch.empty(4096, 1024, device="meta"),), target="sm_90")
    ).splitlines()
    assert (lines[0], max(map(len, lines)) <= 40) == ("3 of 6 fused", True)
    assert [each for each in lines if "*" in each] == ["  *.0 (3): LayerNorm", "  *.1 (3): linear"]


def test_a_path_keeps_modules_that_are_named_self_or_fn():
    inner = nn.Sequential(collections.OrderedDict([("self", nn.LayerNorm(8)), ("fn", nn.LayerNorm(8))]))
    report = wn.explain(nn.Sequential(inner).to(DEVICE), (randn(2, 8),))
    assert [each.where for each in report.decisions] == ["0.self", "0.fn"]


def test_groups_of_one_value_are_left():
    def function(x):
        return torch.group_norm(x, 8)

    compiled, decisions = rewritten(function)
    torch.testing.assert_close(compiled(x := randn(1, 8)), function(x), rtol=0, atol=1e-4)
    assert [each.reason for each in decisions] == ["each of its groups has one value"]


def test_by_default_a_small_norm_stays_with_inductor_and_says_so():
    (decision,) = wn.explain(nn.LayerNorm(8, device=DEVICE), (randn(2, 8),)).decisions
    assert not decision.fused
    assert "Inductor" in decision.reason


@pytest.mark.parametrize(
    ("shape", "bias", "last", "reason"),
    [
        ((64, 784, 96), False, False, "backward pass is slower"),
        ((64, 28, 28, 96), False, False, "would transpose the input"),
        ((64, 28, 28, 96), False, True, "backward pass is slower"),
        ((64, 784, 96), True, False, "fuses the step before it"),
    ],
)
def test_by_default_a_row_norm_after_a_convolution_is_taken_only_if_nothing_is_copied(
    shape, bias, last, reason
):
    convolution = nn.Conv2d(96, 96, 1, bias=bias, device="meta")

    def function(image):
        output = F.layer_norm(convolution(image).permute(0, 2, 3, 1).view(shape), (96,))
        return output if last else convolution(output.movedim(-1, 1).view(64, 96, 28, 28))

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


def test_a_view_that_makes_no_groups_is_not_taken_for_one():
    def function(x):
        y = F.rms_norm(x, (8,)).view(-1)
        scale = y.abs().amax(-1, keepdim=True) / 127
        return (y / scale).round().to(torch.int8), scale

    assert [each.shape for each in rewritten(function)[0](randn(8))] == [(8,), (1,)]


def test_a_learned_smoothing_scale_keeps_its_gradient():
    tensors = {"x": randn(5, 24), "smooth": leaf(24)}
    compiled, _ = rewritten(quantizes)
    torch.testing.assert_close(outcome(compiled, tensors)[1:], outcome(quantizes, tensors)[1:])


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
    assert len(before.decisions) == 3
    wn.patch(model)
    assert wn.explain(model, (x,), options=ALWAYS) == before


@pytest.mark.parametrize(
    ("options", "message"), [({"fuse": "never"}, "fuse must be"), ({"fusion": 1}, "but got 'fusion'")]
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        wn.explain(torch.sin, (randn(2),), options=options)


def test_an_option_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match="max_autotune must be of type bool"):
        wn.explain(torch.sin, (randn(2),), options={"max_autotune": "no"})


def test_a_reset_releases_cuda_graphs(monkeypatch):
    torch.compiler.reset()
    torch.compile(lambda x: x, backend="wavenorm")(randn(2))
    calls = []
    monkeypatch.setattr("torch._inductor.cudagraph_trees.reset_cudagraph_trees", lambda: calls.append(1))
    torch.compiler.reset()
    assert calls


def test_inductors_cpp_wrapper_takes_gemms_and_a_lone_gradient():
    def function(x, fixed):
        return F.rms_norm(x, (24,)), (fixed @ fixed.T).relu(), wn.linear(fixed, fixed)

    x, fixed = leaf(5, 24), randn(5, 24)
    compiled = torch.compile(function, backend="wavenorm", options={**ALWAYS, "cpp_wrapper": True})
    actual, expected = (each(x, fixed) for each in (compiled, function))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(each[0], x, fixed) for each in (actual, expected)))


@pytest.mark.gpu
def test_reduce_overhead_mode_trains():
    model, x = Block().to(DEVICE, memory_format=torch.channels_last), channels_last(randn(3, 8, 5, 7))
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend="wavenorm", options={**ALWAYS, "mode": "reduce-overhead"})
    with torch.backends.cudnn.flags(allow_tf32=False):
        for _ in range(4):
            for run, owner in ((compiled, model), (twin, twin)):
                owner.zero_grad()
                run(x).square().sum().backward()
            grads = ([each.grad for each in owner.parameters()] for owner in (model, twin))
            torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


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
