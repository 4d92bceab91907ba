"""Kernels of every regime compile for every target, none of which need be present."""

import json

import pytest
from support import run_python
from support.ptx_shapes import miscompiled_sums

from wavenorm._core.target import TARGETS

ALIGNMENT = {"unaligned": 2, "channels 8-byte aligned": 8}
NATIVE_FP8 = dict.fromkeys(("sm_90", "sm_100", "sm_120", "gfx950"), "quantized e4m3fn")
NATIVE_FP8 |= {"gfx942": "quantized e4m3fnuz"}


def compiled(what, target):
    return json.loads(run_python("-m", "support.compile_cases", what, target, without=["TRITON_INTERPRET"]))


@pytest.mark.parametrize("target", TARGETS)
def test_wide_loads_no_spills_and_enough_shared_memory(target):
    faults, found = [], compiled("resources", target)
    assert {"narrow", "channels single-pass", "GEMM of int8", "ranks merge"} <= found.keys()
    for case, kernels in found.items():
        family = "channel" if case.startswith("channel") else "row"
        names = {f"{family}_forward", f"{family}_forward" if "quantized" in case else f"{family}_backward"}
        names = {"GEMM": {"gemm"}, "ranks": {"channel_forward"}}.get(case.split()[0], names)
        assert {each["kernel"] for each in kernels} >= names
        assert bool(kernels[0]["matrix"]) == case.startswith("GEMM")
        assert kernels[0]["converts"] == (case == NATIVE_FP8.get(target))
        for each in kernels:
            assert each["waits_first"], (case, each)
            assert not each["miscompiled"], (case, each)
            # NVIDIA's PTX repeats a parameter's loads for each value, so counting them tells little there.
            width = each["usual_load_bytes" if target.startswith("gfx") else "load_bytes"]
            # On AMD, a 16-bit tensor beside a float32 one takes as many elements at a time as that does.
            mixed = case == "every fusion" and target.startswith("gfx")
            narrow = width < (8 if mixed else ALIGNMENT.get(case, 16)) and not each["merges"]
            spills = each["spills"] > 0 and (target.startswith("gfx") or not case.startswith("wide"))
            if narrow or spills or each["shared_bytes"] > TARGETS[target].shared_bytes - 1024:
                faults.append((case, each))
    assert faults == []


def test_no_alignment_gives_ptxas_the_sum_that_it_miscompiles():
    assert compiled("shifted_products", "sm_90") == []
    miscompiled = """
        mul.lo.s32 %r10, %r1, %r2;
        shl.b32 %r11, %r10, 3;
        shl.b32 %r12, %r3, 2;
        add.s32 %r13, %r11, %r12;
        mul.lo.s32 %r14, %r4, %r2;
        shl.b32 %r15, %r14, 2;
    """
    assert miscompiled_sums(miscompiled) == ["%r13"]


def test_the_sum_over_a_group_leaves_the_tiles_layout_alone():
    assert compiled("reshaped_tiles", "sm_90") == [0] * 4


def test_new_sequence_lengths_compile_only_a_few_kernels():
    # Backward with one row program or several, and a sum of few partials or many.
    assert compiled("lengths", "sm_90") == {"row_forward": 1, "row_backward": 2, "sum_partials": 2}


def test_new_image_and_batch_sizes_compile_only_a_few_kernels():
    assert max(compiled("images", "sm_90").values()) <= 12


def test_an_expected_pass_compiles_only_beside_one_that_must_and_no_fault_lasts():
    both = ["row_backward_rms_norm_single_pass", "row_forward_rms_norm_single_pass"]
    assert compiled("together", "sm_90") == [both, [], [], ["row_forward_layer_norm_single_pass"]]


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before_it():
    script = """if True:
        import sys, torch, wavenorm as wn
        from wavenorm._runtime.kernels import load_kernel
        x = torch.empty(2, 8, 4, device="meta")
        plans = [wn.plan(name, x, 4, target="sm_90") for name in sys.argv[1:]]
        print(sorted(load_kernel(each.launches[0]).cache_key for each in plans))
    """
    orders = ("rms_norm", "group_norm"), ("group_norm", "rms_norm")
    first, second = (run_python("-c", script, *order, without=["TRITON_INTERPRET"]) for order in orders)
    assert first == second


def test_each_formula_of_a_gemm_is_a_function_of_its_own():
    assert compiled("formulas", "sm_90")


def test_no_step_of_a_gemm_overwrites_an_operand_that_hopper_still_reads():
    found = compiled("register_operands", "sm_90")
    assert found["plain"] == {"reads_registers": False, "waits": False}
    assert found["int8 weights"] == {"reads_registers": True, "waits": True}
    assert found["with RMSNorm"]["waits"]
    assert all(each["waits"] for each in found.values() if each["reads_registers"]), found


def test_a_compiled_kernels_name_holds_its_norm_and_its_fusions():
    names = [
        "row_forward_rms_norm_residual_silu_single_pass",
        "row_forward_layer_norm_gate_first_single_pass",
        "channel_forward_group_norm_relu_single_pass",
        "gemm_bf16_add_gelu",
    ]
    assert compiled("kernel_names", "sm_90") == {name: name for name in names}


def test_a_wide_row_without_a_weight_is_spread_over_the_threads():
    assert compiled("weightless_rows", "sm_90") == [0] * 3


def test_unaligned_operands_and_heavy_epilogues_do_not_spill():
    assert compiled("heavy_gemms", "sm_90") == [0] * 5


def test_broadcast_operands_compile_and_fit_where_gfx950_copies_them_to_lds():
    assert max(compiled("broadcast_gemms", "gfx950")) <= TARGETS["gfx950"].shared_bytes
