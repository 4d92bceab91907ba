"""Teams, whose programs share a row or a set and exchange partial results within one launch."""

import contextlib
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    DEVICE,
    EMULATED,
    F32,
    ON_GPU,
    assert_accurate,
    leaf,
    planning_for,
    randn,
    team_target,
)
from support.channels import call_for, fusions, image, leaves

import wavenorm as wn
from wavenorm._core.target import TARGETS
from wavenorm._plan import plan_for
from wavenorm._runtime.launch import Executable

WIDTH = 2**16 + 1000


def row_call(function, dtype, *full_size, width=WIDTH, **options):
    tensors = {name: leaf(2, width, dtype=dtype) for name in ("input", *full_size)}
    return function, {**tensors, "normalized_shape": width, "weight": leaf(width, dtype=dtype), **options}


def channel_call(kind, shape, dtype=BF16, fused=False, **options):
    input = image(shape, dtype=dtype)
    return call_for(kind, input, **(fusions(kind, input) if fused else {}), **options)


CALLS = {
    "rms": lambda: row_call(wn.rms_norm, BF16),
    "residual": lambda: row_call(wn.add_layer_norm, BF16, "residual", bias=leaf(WIDTH)),
    "gate first": lambda: row_call(wn.add_rms_norm, F32, "residual", "gate", gate_first=True),
    "epilogue": lambda: row_call(wn.rms_norm, F32, "post_residual", activation="gelu"),
    "rope": lambda: row_call(wn.rms_norm, F32, rope=wn.Rope(randn(2, 8), randn(2, 8), head_dim=8)),
    "odd width": lambda: row_call(wn.layer_norm, F32, width=WIDTH + 1),
    "heads": lambda: row_call(wn.rms_norm, BF16, input=leaf(2, 2, WIDTH, dtype=BF16), weight=leaf(2, WIDTH)),
    "group": lambda: channel_call("group", (2, 6, 100, 120), fused=True, activation="silu"),
    "group of small planes": lambda: channel_call("group", (1, 70, 33, 40), fused=True),
    "batch": lambda: channel_call("batch", (5, 2, 90, 104), fused=True, activation="silu"),
    "instance with odd planes": lambda: channel_call("instance", (2, 2, 181, 183)),
}
each_call = pytest.mark.parametrize("name", CALLS)


def passes_in_teams(name):
    """A row's backward pass takes a team only if it is aligned."""
    return 1 if name == "odd width" else 2


@contextlib.contextmanager
def in_teams(passes=2, target=None, **fields):
    """Plan for teams, and check that at least so many passes ran in them."""
    ran, run = [], Executable.run
    with planning_for(target or team_target(**fields)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executable, "run", lambda self, tensors: ran.append(run(self, tensors)) or ran[-1])
        yield
    assert sum("slots" in tensors for tensors in ran) >= passes


def results(function, arguments):
    """Return the outputs, and the gradients for upstream ones that equal those."""
    outputs = function(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    detached = [each.detach() for each in outputs]
    return *detached, *torch.autograd.grad(outputs, leaves(arguments), detached)


@each_call
def test_a_team_is_accurate(name):
    function, arguments = CALLS[name]()
    with in_teams(passes_in_teams(name)):
        assert_accurate(function, **arguments)


@pytest.mark.parametrize(("kind", "samples"), [("group", 1), ("batch", 3)])
def test_members_that_loop_are_accurate(kind, samples):
    target = dataclasses.replace(team_target(), compute_units=3)
    function, arguments = channel_call(kind, (samples, 1, 1100 // samples * target.wave + 1), fused=True)
    plan = plan_for(target, function, (), arguments)
    assert all(way.launches[1]._arguments["TILE"].looped for way in (plan, plan.backward))
    with in_teams(target=target):
        assert_accurate(function, **arguments)


@settings(max_examples=4)
@given(members=st.integers(1, 9), plane=st.integers(33_000, 50_000), offset=st.sampled_from([0, 1000]))
def test_any_group_is_accurate(members, plane, offset):
    input = (image((1, members, plane // members + 1)) + offset).detach().requires_grad_()
    with in_teams():
        assert_accurate(wn.group_norm, input, 1, leaf(members), leaf(members))


@pytest.mark.parametrize("name", ["residual", "group", "batch"])
def test_a_team_of_a_zero_input_ends(name):
    function, arguments = CALLS[name]()
    for each in leaves(arguments):
        each.detach().zero_()
    with in_teams():
        assert not any(each.any() for each in results(function, arguments))


def test_a_nan_spoils_only_its_row():
    input = randn(2, WIDTH)
    input[0, -1] = torch.nan
    with in_teams(1):
        output = wn.layer_norm(input, WIDTH)
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


def test_a_rows_result_does_not_depend_on_its_batch():
    input = randn(3, WIDTH)
    with in_teams():
        assert torch.equal(wn.layer_norm(input, WIDTH)[2:], wn.layer_norm(input[2:], WIDTH))


def test_groups_are_quantized_in_the_same_launch():
    with in_teams(1):
        assert_accurate(wn.rms_norm_quant, randn(2, 2**16 + 1024), 2**16 + 1024, quant=wn.MXFP8)


def test_dropout_draws_the_mask_that_two_reads_do():
    function, arguments = row_call(wn.add_rms_norm, F32, "residual", dropout_p=0.3)
    found = []
    for context in in_teams(), planning_for(dataclasses.replace(team_target(), teams=False)):
        torch.manual_seed(0)
        with context:
            found.append(results(function, arguments))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_members_that_help_out_work_in_place():
    x, residual = randn(2, 2, WIDTH, dtype=BF16)
    with in_teams(patience=0):
        expected = wn.add_layer_norm(x, residual, WIDTH)
        wn.add_layer_norm(x, residual, WIDTH, out=(x, residual))
    assert all(map(torch.equal, (x, residual), expected))


def test_a_dirty_workspace_is_cleared_and_the_first_result_in_a_slot_stands():
    input = randn(1, WIDTH)
    plan = plan_for(team_target(), wn.rms_norm, (input, WIDTH), {"eps": 0.0})
    tensors = {"input": input, "output": torch.empty_like(input)}
    workspace = torch.full((plan.workspace_bytes,), 0x41, dtype=torch.uint8, device=DEVICE)
    plan.execute(tensors, workspace)
    torch.testing.assert_close(tensors["output"], torch.rms_norm(input, (WIDTH,), eps=0.0))

    # Without the launch that clears them, the slots keep the earlier input's moments.
    doubled = {"input": 2 * input, "output": torch.empty_like(input)}
    dataclasses.replace(plan, launches=plan.launches[1:]).execute(doubled, workspace)
    assert torch.equal(doubled["output"], 2 * tensors["output"])


def test_a_wide_rows_plan_still_executes_with_no_workspace():
    tensors = {"input": randn(1, WIDTH), "output": randn(1, WIDTH)}
    with in_teams(1):
        plan_for(team_target(), wn.rms_norm, (tensors["input"], WIDTH), {}).execute(tensors)
    torch.testing.assert_close(tensors["output"], torch.rms_norm(tensors["input"], (WIDTH,)))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_two_teams_fit_the_chip_and_each_member_has_a_thread_to_watch_it(target):
    target, found = dataclasses.replace(target, teams=True), 0
    for size in (3 * 2**power for power in range(14, 24)):
        input = torch.empty(4, 1, size, device="meta", requires_grad=True)
        for function, argument in (wn.rms_norm, size), (wn.group_norm, 1):
            plan = plan_for(target, function, (input, argument), {})
            for way in (each for each in (plan, plan.backward) if "slots" in each._buffers.scratch):
                members, launch = way._buffers.scratch["slots"].numel // 4, way.launches[1]
                assert 1 < members <= min(target.compute_units, launch.num_warps * target.wave)
                found += 1
    assert found >= 8


@pytest.mark.skipif(not (ON_GPU or EMULATED), reason="in the interpreter, members always help out")
@each_call
def test_helping_out_gives_the_same_bits(name, monkeypatch):
    function, arguments = CALLS[name]()
    with in_teams(passes_in_teams(name)):
        expected = results(function, arguments)
    # The emulator then runs only a few programs at a time.
    monkeypatch.setattr("emulator.machine._BATCH", 24)
    with in_teams(passes_in_teams(name), patience=0):
        assert all(map(torch.equal, results(function, arguments), expected))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["residual", "group"])
def test_teams_end_beside_a_kernel_that_holds_most_of_the_chip(name):
    from support.hog import hogging

    function, arguments = CALLS[name]()
    with in_teams():
        expected = results(function, arguments)
        with hogging() as still_held:
            found = results(function, arguments)
            torch.cuda.current_stream().synchronize()
            # One compute unit holds no whole team, so these ended by helping out.
            assert still_held()
    assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
def test_teams_in_graph_replays_on_two_streams():
    inputs, streams, graphs = randn(2, 64, WIDTH), [torch.cuda.Stream() for _ in range(2)], []
    outputs = torch.empty_like(inputs)
    with in_teams():
        wn.layer_norm(inputs[0], WIDTH, out=outputs[0])
        for input, output in zip(inputs, outputs, strict=True):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                wn.layer_norm(input, WIDTH, out=output)
        for _ in range(20):
            inputs.normal_()
            torch.cuda.synchronize()
            for stream, graph in zip(streams, graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            torch.cuda.synchronize()
            assert torch.equal(outputs, wn.layer_norm(inputs, WIDTH))
