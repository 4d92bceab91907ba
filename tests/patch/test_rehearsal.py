"""A first call knows which kernels will follow, so that they compile side by side."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, channels_last, leaf, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import wavenorm as wn
from wavenorm._patch.blocks import captures
from wavenorm._runtime import launch
from wavenorm._runtime.cache import forget_plans


@pytest.fixture
def ran(monkeypatch):
    """A list that gets each pass as it first runs, with the passes that it expects."""
    passes = []
    monkeypatch.setattr(launch, "compile_together", lambda own, others: passes.append((*own, others())))
    forget_plans()
    yield passes
    forget_plans()


@pytest.fixture
def rehearsed(monkeypatch):
    passes = []
    monkeypatch.setattr(captures, "compile_together", passes.extend)
    return passes


def launches_of(schedules):
    return {repr((each, each._arguments)) for schedule in schedules for each in schedule.launches}


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.up = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 32)

    def forward(self, x):
        x = x + self.mix(x)
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + F.silu(gate) * up


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


def stack(kind):
    model = nn.Sequential(kind(), kind()).to(DEVICE)
    return model, copy.deepcopy(model), wn.patch(model, fuse=True)


@pytest.mark.parametrize("frozen", [(), ("weight",), ("input", "mod_shift")], ids=str)
def test_a_forward_pass_expects_its_backward_pass(ran, frozen):
    tensors = {"input": leaf(2, 3, 16), "weight": leaf(16), "mod_shift": leaf(2, 1, 16)}
    tensors = {name: each.requires_grad_(name not in frozen) for name, each in tensors.items()}
    output = wn.layer_norm(normalized_shape=16, **tensors)
    output.backward(torch.ones_like(output))
    (_, expected), (backward, _) = ran
    assert launches_of(expected) == launches_of([backward])


def test_inference_expects_nothing(ran):
    with torch.no_grad():
        wn.rms_norm(leaf(3, 16), 16)
    assert [expected for _, expected in ran] == [()]


@pytest.mark.parametrize("kind", [Rows, Images])
def test_a_capture_knows_every_launch_of_its_block(kind, ran, rehearsed):
    model, _, report = stack(kind)
    x = leaf(2, 3, 16) if kind is Rows else channels_last(leaf(2, 8, 3, 3)).detach().requires_grad_()
    output = model(x)
    output.backward(torch.ones_like(output))
    assert len(report.fused) == 2
    assert launches_of(rehearsed) == launches_of(each for each, _ in ran)


def test_a_rehearsal_changes_nothing(rehearsed):
    model, twin, _ = stack(Images)
    x, state = leaf(2, 8, 3, 3), torch.get_rng_state()
    for each in (model, twin):
        checkpoint(each, x, use_reentrant=False).square().sum().backward()
    assert rehearsed
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(model[0].norm.weight.grad, twin[0].norm.weight.grad, rtol=1e-4, atol=1e-4)


def test_a_constant_weight_leaves_no_fake_tensor_in_autocasts_cache():
    weight = nn.Parameter(torch.eye(16, device=DEVICE))
    constant = torch.compiler.assume_constant_result(lambda: weight)

    class Projected(Rows):
        def forward(self, x):
            return F.linear(super().forward(x), constant())

    model, _, report = stack(Projected)
    with torch.autocast(weight.device.type, torch.bfloat16):
        assert type(model(leaf(2, 3, 16))) is torch.Tensor
    assert len(report.fused) == 2


def test_a_function_that_is_allowed_in_graphs_is_not_rehearsed(monkeypatch):
    @torch.compiler.allow_in_graph
    def counted(x):
        calls.append(None)
        return x + 1

    class Counting(Rows):
        def forward(self, x):
            return counted(super().forward(x))

    counts = []
    for rehearse in (captures.rehearse, lambda *_: []):
        calls = []
        monkeypatch.setattr(captures, "rehearse", rehearse)
        stack(Counting)[0](leaf(2, 3, 16))
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_a_captured_blocks_parameters_can_be_swapped():
    model, _, _ = stack(Rows)
    model(leaf(2, 3, 16))
    for each in model.parameters():
        torch.utils.swap_tensors(each, nn.Parameter(torch.ones_like(each)))
        assert each.eq(1).all()


@pytest.mark.gpu
def test_a_first_backward_pass_finds_its_kernels_compiled():
    script = """if True:
        import json, torch, triton, wavenorm as wn
        names = []
        triton.knobs.compilation.listener = lambda *, metadata, **_: names.append(metadata["name"])
        x, weight = (torch.randn(*shape, device="cuda", requires_grad=True) for shape in ((999, 64), (64,)))
        output = wn.rms_norm(x, 64, weight)
        early = len(names)
        output.backward(torch.ones_like(output))
        print(json.dumps([early, len(names)]))
    """
    assert json.loads(run_python("-c", script)) == [3, 3]
