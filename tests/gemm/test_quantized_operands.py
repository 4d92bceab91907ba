"""`wavenorm.linear` on whatever `wavenorm.quantize` makes."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, DEVICE, F16, F32, ON_GPU, planning_for, randn
from support.gemms import assert_as_accurate
from support.quant import E5M2, E8M0, FNUZ, FP8, INT4, INT8, QMAX, table
from torch.utils._pytree import tree_map

import wavenorm as wn
from wavenorm._core.target import TARGETS

replace = dataclasses.replace
FORMATS = {
    "int8": wn.Quant(INT8),
    "e4m3": wn.Quant(FP8, group_size="tensor"),
    "fnuz groups": wn.Quant(FNUZ, group_size=128, scale_layout="column_aligned"),
    "e5m2 powers": wn.Quant(E5M2, scale_dtype=E8M0),
    "int4 rows": wn.Quant(INT4),
    "int4": wn.Quant(INT4, group_size=128, scale_dtype=BF16),
    "mxfp8": wn.MXFP8,
    "mxfp4": replace(wn.MXFP4, scale_layout="swizzled"),
    "nvfp4": replace(wn.NVFP4, tensor_scale=0.01),
    "nvfp4 blocked": replace(
        wn.NVFP4, scale_layout="blocked", tensor_scale=torch.tensor([0.01], device=DEVICE)
    ),
}
each_format = pytest.mark.parametrize("quant", FORMATS.values(), ids=FORMATS)


def check(input, weight, dtype=BF16, bias=None):
    """Hold a call to the accuracy rule, beside dequantizing and then multiplying in a dtype."""
    x, w = (each.dequantize() if isinstance(each, wn.Quantized) else each for each in (input, weight))
    plain, exact = (F.linear(x.to(each).double(), w.to(each).double()) for each in (dtype, torch.float64))
    offset = 0 if bias is None else bias
    # Rounding the result is the same on either side, and would hide a small error.
    assert_as_accurate(
        wn.linear(input, weight, bias, out_dtype=F32), (plain + offset).float(), exact + offset
    )


@each_format
@pytest.mark.parametrize(("m", "k", "n"), [(5, 1312, 17), (70, 203, 131)])
def test_each_format_of_weight(quant, m, k, n):
    weight = randn(n, k) * randn(1, k).exp()
    check(randn(m, k, dtype=BF16), wn.quantize(weight, quant), bias=randn(n))


@pytest.mark.parametrize(
    ("m", "k", "group_size", "dtype"),
    [
        (1, 1024, 128, BF16),
        (12, 640, 128, F16),
        (33, 1280, 128, BF16),
        (64, 1001, 256, F16),
        (7, 1600, 512, F32),
    ],
    ids=str,
)
@pytest.mark.parametrize("element", [INT4, wn.MXFP4.dtype], ids=str)
def test_each_tile_for_four_bits(element, m, k, group_size, dtype):
    weight = randn(70, k) * randn(1, k).exp()
    check(randn(m, k, dtype=dtype), wn.quantize(weight, wn.Quant(element, group_size=group_size)), dtype)


@pytest.mark.parametrize(("group_size", "rounds"), [(64, True), (128, False)])
def test_a_block_within_one_group_has_its_sums_scaled_and_not_its_weights(group_size, rounds):
    input, weight = (
        randn(40, 512, dtype=BF16),
        wn.quantize(randn(16, 512), wn.Quant(INT4, group_size=group_size)),
    )
    if not TARGETS[wn.plan(wn.linear, input, weight).target].async_copy:
        pytest.skip("only the tiles for NVIDIA's recent GPUs do so")
    error = wn.linear(input, weight, out_dtype=F32) - input.double() @ weight.dequantize().double().T
    assert (error.abs().max().item() > 1e-3) == rounds


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_every_power_of_two_scales_its_group(dtype):
    weight = wn.quantize(torch.ones(256, 64, device=DEVICE), wn.MXFP4)
    # Each value is 1, and the input lifts the smallest scales out of the subnormal range.
    weight.data.view(torch.uint8).fill_(0x22)
    weight.scale.view(torch.uint8)[:, 0] = torch.arange(256, device=DEVICE)
    powers = torch.tensor([*(2.0**each for each in range(-127, 128)), torch.nan], dtype=torch.float64)
    for lift, rows in ((2.0**20, slice(128)), (1.0, slice(128, None))):
        input = lift * torch.eye(1, 64, device=DEVICE, dtype=dtype)
        found = wn.linear(input, weight)[0].double().cpu()
        torch.testing.assert_close(found[rows], lift * powers[rows], rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def _blas_from_eight_rows(monkeypatch):
    monkeypatch.setattr("wavenorm._gemm.by_blas._MIN_ROWS", {4: 8, 8: 8})
    monkeypatch.setattr("wavenorm._gemm.by_blas._MIN_PRODUCTS", 0)


@pytest.mark.usefixtures("_blas_from_eight_rows")
@each_format
@pytest.mark.parametrize(("k", "dtype"), [(1024, BF16), (203, F16)], ids=str)
def test_with_many_rows_the_weight_is_written_out_for_blas(quant, k, dtype, launches):
    input, weight = randn(2, 4, k, dtype=dtype), wn.quantize(randn(19, k) * randn(1, k).exp(), quant)
    bias = randn(19, dtype=dtype)
    launches.clear()
    found = wn.linear(input, weight, bias, activation="silu")
    exact = F.silu(F.linear(input.double(), weight.dequantize().double(), bias.double()))
    assert_as_accurate(found, F.silu(F.linear(input, weight.dequantize().to(dtype), bias)), exact)
    assert [each._launch.kernel for each in launches[0]._launchers] == ["dequantize"]


@pytest.mark.usefixtures("_blas_from_eight_rows")
@pytest.mark.parametrize("scale_shape", [(19,), (19, 1), ()])
def test_a_plain_weight_goes_to_blas_too(scale_shape):
    weight, scale = (40 * randn(72, 19)).to(INT8).T, randn(*scale_shape).abs()
    input, floats = randn(9, 72, dtype=BF16), weight * scale.reshape(-1, 1)
    found = wn.linear(input, weight, weight_scale=scale)
    assert_as_accurate(found, input @ floats.T.to(BF16), input.double() @ floats.T.double())
    with pytest.raises(ValueError, match=r"weight_scale must have the shape \(19,\)"):
        wn.linear(input, weight, weight_scale=randn(18))


class Scaled(torch.nn.Module):
    def forward(self, input, weight, scale):
        return wn.linear(input, weight, weight_scale=scale)


@pytest.mark.usefixtures("_blas_from_eight_rows")
def test_the_choice_of_blas_limits_no_graph_and_loses_no_gradient(launches, monkeypatch):
    input, weight, scale = randn(9, 32, dtype=BF16), (9 * randn(4, 32)).to(INT8), randn(4)
    torch.compile(Scaled(), backend="aot_eager", fullgraph=True, dynamic=False)(input, weight, scale)
    assert launches[-1]._launchers[0]._launch.kernel == "dequantize"
    sizes = {0: torch.export.Dim("rows")}, None, None
    program = torch.export.export(Scaled(), (input, weight, scale), dynamic_shapes=sizes).module()
    assert program(input[:3], weight, scale).shape == (3, 4)

    monkeypatch.delenv("WAVENORM_STRICT")
    program = torch.export.export(Scaled(), (input, weight, scale)).module()
    expected = (input.float() @ weight.float().T).sum(0)
    mapped = torch.vmap(Scaled(), (None, None, 0))
    for output in (program(input, weight, scale.requires_grad_()), mapped(input, weight, scale[None])):
        torch.testing.assert_close(torch.autograd.grad(output.sum(), scale)[0], expected, rtol=0.02, atol=1)


@settings(max_examples=12)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([None, *FORMATS]),
    st.sampled_from([(3,), (2, 35), ()]),
    st.integers(16, 300),
)
def test_any_format_of_input_with_any_weight(left, right, leading, k):
    weight = wn.quantize(randn(24, k), FORMATS[right]) if right else randn(24, k, dtype=BF16)
    check(wn.quantize(randn(*leading, k), FORMATS[left]), weight)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_a_weight_is_rounded_only_to_the_inputs_dtype(dtype):
    input, weight = randn(4, 256, dtype=dtype), wn.quantize(randn(24, 256), wn.Quant(INT4, group_size=64))
    check(input, weight, dtype)
    assert wn.linear(input, weight).dtype == dtype


@pytest.mark.parametrize("dtype", [each for each in QMAX if each != INT8], ids=str)
@pytest.mark.parametrize("target", [None] if ON_GPU else [None, "gfx90a"], ids=lambda name: name or "own")
def test_every_code_has_its_value(dtype, target):
    values = table(dtype).to(DEVICE)
    weight = wn.quantize(randn(len(values), 1), wn.Quant(dtype, static_scale=1.0))
    weight.data.view(torch.uint8)[:, 0] = torch.arange(len(values))
    with planning_for(TARGETS[target]) if target else torch.no_grad():
        found = wn.linear(torch.ones(1, 1, device=DEVICE), weight)[0].double()
    torch.testing.assert_close(found, values, rtol=0, atol=0, equal_nan=True)


def test_what_lies_in_an_unused_half_of_a_byte_does_not_count():
    input, weight = (wn.quantize(randn(rows, 33), wn.Quant(INT4)) for rows in (3, 8))
    expected = wn.linear(input, weight)
    for each in (input, weight):
        each.data[:, -1] |= 0x70
    assert torch.equal(wn.linear(input, weight), expected)


def test_two_of_one_format_with_a_scale_for_each_row_are_multiplied_in_8_bits():
    input, weight = (wn.quantize(randn(rows, 64), wn.Quant(INT8)) for rows in (3, 8))
    assert torch.equal(wn.linear(input, weight), wn.linear(input, weight.data, weight_scale=weight.scale))


@pytest.mark.parametrize("name", ["int4", "nvfp4 blocked", "mxfp8"])
def test_the_fallback_and_a_traced_graph_agree_with_the_kernel(name, monkeypatch, launches):
    weight = wn.quantize(randn(24, 256), FORMATS[name])
    compiled = torch.compile(wn.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for input in (randn(3, 256), randn(5, 256)):
        launches.clear()
        expected = wn.linear(input, weight)
        assert torch.equal(compiled(input, weight), expected)
        assert len(launches) == 2
    monkeypatch.setenv("WAVENORM_DISABLE", "1")
    torch.testing.assert_close(wn.linear(input, weight), expected, rtol=1e-4, atol=1e-4)


def test_an_input_that_trains_gets_its_gradient_from_pytorch(monkeypatch):
    monkeypatch.delenv("WAVENORM_STRICT")
    input, weight = randn(3, 64).requires_grad_(), wn.quantize(randn(8, 64), wn.MXFP4)
    (grad,) = torch.autograd.grad(wn.linear(input, weight).sum(), input)
    torch.testing.assert_close(grad, weight.dequantize().sum(0).expand(3, -1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: {"weight": replace(q, scale=q.scale[:, :1])}, r"shape \(8, 2\) for a group_size of 128"),
        (
            lambda q: {"weight": replace(q, scale=q.scale.to("meta"))},
            "weight.scale must be on input's device",
        ),
        (lambda q: {"weight": replace(q, data=q.data.to("meta"))}, "weight must be on input's device"),
        (lambda q: {"weight": replace(q, data=q.data.float())}, "weight.data must have a quantized dtype"),
        (
            lambda q: {"weight": replace(q, scale=q.scale.to(torch.uint8))},
            "view it as the dtype of the scales",
        ),
        (lambda _: {"input": randn(3, 128)}, r"have \(3, 128\) and \(8, 256\)"),
        (lambda q: {"weight": replace(q, tensor_scale=randn(3))}, "tensor_scale must have one element"),
        (lambda _: {"weight_scale": randn(8)}, "has its own scales"),
    ],
)
def test_a_bad_weight_is_named(change, message):
    weight = wn.quantize(randn(8, 256), FORMATS["int4"])
    with pytest.raises(ValueError, match=message):
        wn.linear(**{"input": randn(3, 256), "weight": weight, **change(weight)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: replace(q, data=q.data.view(torch.uint8)), "int4 and no other format has the dtype uint8"),
        (lambda q: replace(q, data=q.data.view(torch.int32)), "data must have a quantized dtype"),
        (lambda q: replace(q, scale=randn(8, 4)), "for a group_size of 32"),
        (lambda q: replace(q, scale=1.0), "scale must be a tensor"),
    ],
)
def test_a_checkpoints_tensors_are_never_read_as_another_format(change, message):
    weight = tree_map(lambda each: each, change(wn.quantize(randn(8, 64), wn.MXFP4)))
    for use in (weight.dequantize, lambda: wn.linear(randn(3, 64), weight)):
        with pytest.raises((TypeError, ValueError), match=message):
            use()


def test_the_operator_of_the_first_release_still_runs():
    input, weight, scale = randn(3, 32), randn(8, 32).to(INT8), randn(8)
    found = torch.ops.wavenorm.linear(input, weight, None, scale, None, F32, False, None, F32)
    assert torch.equal(found, wn.linear(input, weight, weight_scale=scale))


@pytest.mark.parametrize("outer", [0.0, 2.0, torch.tensor(2.0, device=DEVICE)], ids=str)
def test_a_tensor_scale_multiplies_the_scales_of_rows_too(outer):
    input, weight = (wn.quantize(randn(rows, 64), wn.Quant(INT8)) for rows in (3, 8))
    check(input, replace(weight, tensor_scale=outer))
