import dataclasses

import pytest
import torch
from support import BF16

import wavenorm as wn
from wavenorm._core.target import TARGETS, named_target

each_target = pytest.mark.parametrize("target", TARGETS)


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def rms_plan(rows, width, target):
    return wn.plan(wn.rms_norm, meta(rows, width), width, meta(width), target=target)


def test_a_plan_reads_as_its_launches():
    plan = rms_plan(16384, 4096, "sm_90")
    (forward,), (backward, sums) = plan.launches, plan.backward.launches

    def shown(launch):
        return (
            f"grid {' x '.join(map(str, launch.grid))}, {launch.num_warps} warps, tile %d x %d" % launch.tile
        )

    assert str(plan).splitlines() == [
        "forward on sm_90, 0 bytes of workspace",
        f"  row_forward: {shown(forward)}, single-pass",
        f"backward on sm_90, {plan.backward.workspace_bytes:,} bytes of workspace",
        f"  row_backward: {shown(backward)}, single-pass",
        f"  sum_partials: {shown(sums)}",
    ]


def test_inference_has_no_backward():
    with torch.no_grad():
        assert rms_plan(8, 64, "sm_90").backward is None


def test_a_refusal_has_a_reason_and_no_launches():
    plan = wn.plan("rms_norm", meta(4, 8, dtype=torch.float64), 8, target="gfx942")
    assert (plan.applicable, plan.launches, plan.workspace_bytes) == (False, (), 0)
    assert str(plan) == "not applicable: the kernels take float32, float16 and bfloat16, not torch.float64"


@pytest.mark.parametrize(
    ("op", "target", "message"),
    [(torch.relu, None, "op must be one of"), ("rms_norm", "h100", "target must name a GPU")],
)
def test_an_unknown_op_or_target(op, target, message):
    with pytest.raises(ValueError, match=message):
        wn.plan(op, meta(4, 8), 8, target=target)


@pytest.mark.parametrize(
    ("name", "wave"),
    [("gfx942:sramecc+:xnack-", 64), ("gfx908", 64), ("gfx1151", 32), ("sm_89", 32), ("sm_120", 32)],
)
def test_gpus_that_are_not_listed(name, wave):
    assert named_target(name).wave == wave
    assert rms_plan(4096, 4096, name).target == name.split(":")[0]


@each_target
def test_backward_gives_every_compute_unit_the_same_number_of_programs(target):
    for width in (128, 1024, 4096, 8192):
        assert (
            rms_plan(2**16, width, target).backward.launches[0].grid[0] % TARGETS[target].compute_units == 0
        )


@each_target
@pytest.mark.parametrize("width", [1, 8, 13, 128])
def test_many_narrow_rows_fit_the_grid(target, width):
    (launch,) = rms_plan(80_000_000, width, target).launches
    assert launch.grid[0] * launch.num_warps * TARGETS[target].wave < 2**32


@each_target
@pytest.mark.parametrize("width", [2**15, 2**16, 100_000])
def test_no_backward_thread_holds_more_values_than_it_has_registers(target, width):
    for launch in wn.plan(wn.rms_norm, meta(512, width), width, target=target).backward.launches:
        assert launch.tile[0] * launch.tile[1] < 255 * launch.num_warps * TARGETS[target].wave


def test_a_grid_beyond_the_limit_is_refused():
    plan = rms_plan(2**33, 128, "gfx942")
    assert not plan.applicable
    assert "programs" in plan.reason


@each_target
@pytest.mark.parametrize("width", [13, 128, 4096, 4097, 65536, 2**20])
def test_the_forward_tile_ignores_the_row_count(target, width):
    plans = [rms_plan(rows, width, target) for rows in (1, 2, 17, 4096)]
    assert len({tuple((launch.tile, launch.num_warps) for launch in plan.launches) for plan in plans}) == 1


@each_target
@pytest.mark.parametrize("rows", [1, 8, 9, 33, 256, 4096])
@pytest.mark.parametrize("width", [64, 1023, 4096, 65536, 2**20])
def test_workspace_is_never_of_the_inputs_size(target, rows, width):
    input = meta(rows, width)
    plan = wn.plan(
        wn.layer_norm, input, width, meta(width), meta(width), input_bias=meta(width), target=target
    )
    assert plan.workspace_bytes <= 0.01 * input.nbytes
    assert plan.backward.workspace_bytes <= 0.51 * input.nbytes


def test_offsets_are_64_bit_in_every_launch_that_needs_it():
    sparse = torch.empty_strided((2, 256), (2**31, 1), dtype=BF16, device="meta", requires_grad=True)
    for input, long in ((meta(2**23 + 16, 256), True), (sparse, True), (meta(2**20, 256), False)):
        plan = wn.plan(wn.rms_norm, input, 256, target="sm_90")
        assert [each.launches[0]._arguments["TILE"].long_offsets for each in (plan, plan.backward)] == [
            long,
            long,
        ]


def test_a_plan_is_a_dataclass_and_a_pytree():
    plan = rms_plan(8, 64, "sm_90")
    assert dataclasses.is_dataclass(plan)
    assert torch.utils._pytree.tree_map(lambda leaf: leaf, plan) == plan
    assert "sm_90" in torch.utils._pytree.tree_leaves(plan)


def test_launches_overlap_only_where_the_gpu_can_and_never_before_programs_that_stay():
    input, weight = (
        torch.empty(shape, device="meta", requires_grad=True) for shape in ((64, 2**20), (2**20,))
    )

    def links(target):
        plan = wn.plan(wn.rms_norm, input, 2**20, weight, target=target)
        return [[tuple(launch._arguments["PDL"]) for launch in way.launches] for way in (plan, plan.backward)]

    # Backward reduces, sums and applies.
    assert links("sm_90") == [[(False, True), (True, False)], [(False, True), (True, False), (False, False)]]
    # A lone launch overlaps whichever kernel came before it.
    (lone,) = wn.plan(wn.rms_norm, input[:, :64], 64, target="sm_90").launches
    assert tuple(lone._arguments["PDL"]) == (True, False)
    for target in ("sm_80", "sm_89", "gfx942"):
        assert links(target) == [[(False, False)] * 2, [(False, False)] * 3]
