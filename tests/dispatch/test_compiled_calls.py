"""Inductor's code calls the kernels' plans with no dispatcher in between."""

import pytest
import torch
from support import leaf, randn
from torch._inductor.utils import run_and_get_code

import wavenorm as wn
from wavenorm._dispatch import traced
from wavenorm._runtime.cache import forget_plans


def norm(x, weight):
    return wn.rms_norm(x, 32, weight)


def step(function, x, weight):
    output = function(x, weight)
    return output, *torch.autograd.grad(output, (x, weight), output.detach())


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_both_passes_skip_the_operator(dynamic):
    compiled, weight = torch.compile(norm, fullgraph=True, dynamic=dynamic), leaf(32)
    _, passes = run_and_get_code(step, compiled, leaf(6, 32), weight)
    assert len(passes) == 2
    for code in passes:
        assert f'", {not dynamic})' in code
        assert "= torch.ops.wavenorm" not in code
    x = leaf(9 if dynamic else 6, 32)
    torch.testing.assert_close(step(compiled, x, weight), step(norm, x, weight), rtol=0, atol=0)


def test_a_call_with_buffers_skips_the_operator():
    def into(x, weight, out):
        wn.rms_norm(x, 32, weight, out=out)

    x, weight, out = randn(6, 32), randn(32), randn(6, 32)
    _, (code,) = run_and_get_code(torch.compile(into, fullgraph=True), x, weight, out)
    assert "call_site_into(" in code
    assert "torch.ops.wavenorm.fused_into.default(" not in code
    assert torch.equal(out, norm(x, weight))


@pytest.mark.parametrize(
    "view", [lambda b: b[1], lambda b: b[2, :, :], lambda b: b.flatten(0, 1)[-b.shape[1] :]]
)
def test_a_buffer_may_start_at_an_offset_that_depends_on_a_dynamic_size(view):
    def into(x, weight, buffers):
        wn.rms_norm(x, 32, weight, out=view(buffers))

    compiled, weight = torch.compile(into, fullgraph=True, dynamic=True), randn(32)
    for rows in (6, 9):
        x, ours, expected = randn(rows, 32), (buffers := randn(3, rows, 32)), buffers.clone()
        compiled(x, weight, ours)
        into(x, weight, expected)
        assert torch.equal(ours, expected)


def test_a_static_call_is_planned_once_for_each_alignment(monkeypatch, launches):
    compiled, weight, memory = torch.compile(norm, fullgraph=True), randn(32), randn(6 * 32 + 1)
    aligned, unaligned = memory[:-1].view(6, 32), memory[1:].view(6, 32)
    for x in (aligned, unaligned):
        torch.testing.assert_close(compiled(x, weight), norm(x, weight))
    with monkeypatch.context() as patch:
        patch.delattr(traced, "prepare")
        compiled(aligned, weight)
    forget_plans()
    compiled(aligned, weight)
    assert launches[0] is launches[4] is not launches[5]

    monkeypatch.setenv("WAVENORM_DISABLE", "1")
    torch.testing.assert_close(
        compiled(aligned, weight), torch.nn.functional.rms_norm(aligned, (32,), weight)
    )
    assert len(launches) == 6


def test_calls_in_subgraphs_keep_their_own_plans():
    def function(x, weight, choice):
        return torch.cond(
            choice, norm, lambda x, weight: wn.layer_norm(x, 32, weight), (norm(x, None), weight)
        )

    compiled, x, weight = torch.compile(function, fullgraph=True), randn(6, 32), randn(32)
    for choice in (True, False):
        expected = (wn.rms_norm if choice else wn.layer_norm)(norm(x, None), 32, weight)
        assert torch.equal(compiled(x, weight, torch.tensor(choice, device=x.device)), expected)


@pytest.mark.gpu
def test_a_graph_that_inductor_partitions_for_cuda_graphs():
    def function(x, weight):
        return norm(norm(x, weight).cpu().sin().cuda(), weight)

    compiled, weight = torch.compile(function, fullgraph=True, mode="reduce-overhead"), randn(32)
    for _ in range(4):
        x = randn(6, 32)
        torch.testing.assert_close(compiled(x, weight), function(x, weight))
