"""`wavenorm.linear`: the GEMM kernel, called directly."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, EMULATED, F16, F32, ON_GPU, each_dtype, leaf, planning_for, randn
from support.gemms import assert_as_accurate, quantized

import wavenorm as wn
from wavenorm._core.activations import ACTIVATIONS
from wavenorm._core.target import TARGETS, named_target
from wavenorm._gemm.capability import supports

FP8 = wn.fp8_dtype(EMULATED or DEVICE)
# An emulated target may have no matrix instruction for it.
STORED = [each for each in (torch.int8, FP8) if not EMULATED or supports(named_target(EMULATED), each)]
# (M, K, N), for each bucket of M and for split-K.
SIZES = [(1, 1, 1), (3, 40, 24), (16, 256, 64), (5, 4100, 17), (33, 130, 70), (130, 72, 40), (1100, 33, 20)]
each_size = pytest.mark.parametrize(("m", "k", "n"), SIZES)


def check(input, weight, bias=None, weight_scale=None, activation=None, out_dtype=None):
    """Hold a call to the accuracy rule, beside its decomposed form."""
    actual = wn.linear(
        input, weight, bias, weight_scale=weight_scale, activation=activation, out_dtype=out_dtype
    )
    is_quantized = isinstance(input, wn.Quantized)
    data = input.data if is_quantized else input

    def decomposed(dtype, wide):
        y = F.linear(data.to(dtype), weight.to(dtype)).to(wide)
        for scale in (
            input.scale if is_quantized else None,
            None if weight_scale is None else weight_scale.flatten(),
        ):
            y = y if scale is None else y * scale
        return ACTIVATIONS.get(activation, torch.clone)(y if bias is None else y + bias)

    plain = decomposed(F32 if is_quantized else data.dtype, F32).to(
        out_dtype or (BF16 if is_quantized else data.dtype)
    )
    assert_as_accurate(actual, plain, decomposed(torch.float64, torch.float64))
    assert actual.is_contiguous()
    assert not actual._is_view()


@each_dtype
@each_size
def test_float_operands(m, k, n, dtype):
    check(randn(m, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n))


@each_size
@pytest.mark.parametrize("stored", STORED, ids=str)
def test_quantized_weights(m, k, n, stored):
    check(randn(m, k, dtype=BF16), quantized(n, k, dtype=stored), weight_scale=randn(n) / 100)


@each_size
@pytest.mark.parametrize("stored", STORED, ids=str)
def test_a_quantized_norm_feeds_it(m, k, n, stored):
    input = wn.rms_norm_quant(randn(m, k), k, quant=wn.Quant(stored))
    weight = wn.quantize(randn(n, k), wn.Quant(stored))
    check(input, weight.data, randn(n), weight.scale)


def test_int8_sums_are_exact():
    input, weight = wn.quantize(randn(3, 5000), wn.Quant(torch.int8, static_scale=1 / 32)), quantized(8, 5000)
    exact = (input.data.double() @ weight.double().T).float() / 32
    assert torch.equal(wn.linear(input, weight, out_dtype=F32), exact)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    check(randn(4, 32, dtype=F16), randn(8, 32, dtype=F16), randn(8), randn(1), activation, F32)


@pytest.mark.parametrize(
    "view",
    [
        lambda: randn(40),
        lambda: randn(40, 6).t(),
        lambda: randn(3, 2, 41).transpose(0, 1)[..., 1:],
        lambda: randn(2, 1, 1).expand(2, 3, 40),
        lambda: randn(2, 0, 40),
    ],
    ids=["vector", "transposed", "unaligned", "broadcast", "empty"],
)
def test_any_layout(view):
    check(view(), randn(40, 48).t()[::2], randn(48)[::2])


def test_a_scale_and_a_bias_that_are_one_value_expanded():
    check(randn(3, 40), randn(24, 40), randn(1).expand(24), randn(1).expand(24))


def test_the_fallback_does_not_overflow_where_the_kernel_does_not(monkeypatch):
    arguments = randn(3, 512, dtype=F16) * 50, quantized(8, 512), None, randn(8) / 1000
    monkeypatch.setenv("WAVENORM_DISABLE", "1")
    check(*arguments)
    assert wn.linear(*arguments[:2], weight_scale=arguments[3]).isfinite().all()


def test_a_k_of_zero_leaves_the_bias():
    bias = randn(4)
    assert torch.equal(wn.linear(randn(3, 0), randn(4, 0), bias), bias.expand(3, 4))


def test_split_k_is_deterministic_and_keeps_nan_in_its_row():
    input, weight = randn(5, 4100, dtype=BF16), quantized(17, 4100)
    input[2, -1] = torch.nan
    first, second = wn.linear(input, weight), wn.linear(input, weight)
    assert len(wn.plan(wn.linear, input, weight).launches) == 2
    assert torch.equal(first.view(torch.int16), second.view(torch.int16))
    assert first.isnan().sum(1).tolist() == [0, 0, 17, 0, 0]


def test_float32_follows_torchs_precision_setting(request):
    input, weight = torch.full((16, 64), 1 + 2**-14, device=DEVICE), torch.ones(16, 64, device=DEVICE)
    ways = wn.linear, torch.compile(wn.linear, backend="aot_eager", fullgraph=True)
    assert [way(input, weight)[0, 0] for way in ways] == [64 + 2**-8] * 2
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert [way(input, weight)[0, 0] for way in ways] == [64] * 2


def test_autocast_gives_torchs_dtype():
    input, weight = randn(3, 40), randn(8, 40)
    with torch.autocast(DEVICE.type, BF16):
        actual, plain = wn.linear(input, weight), F.linear(input, weight)
    assert_as_accurate(actual, plain, F.linear(input.double(), weight.double()))


def test_gradients_come_from_pytorch_and_that_is_visible(monkeypatch):
    tensors = leaf(3, 40), leaf(8, 40), leaf(8)
    assert "needs gradients" in wn.plan(wn.linear, *tensors).reason
    with pytest.raises(RuntimeError, match="needs gradients"):
        wn.linear(*tensors)
    monkeypatch.delenv("WAVENORM_STRICT")
    outputs = wn.linear(*tensors, activation="silu"), F.silu(F.linear(*tensors))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), tensors) for each in outputs))


def test_compile_and_export_hold_the_op(launches):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, scale):
            return wn.linear(wn.rms_norm_quant(x, 40, quant=wn.Quant(torch.int8)), weight, weight_scale=scale)

    others = quantized(8, 40), randn(8)
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True, dynamic=True)
    shapes = ({0: torch.export.Dim("m")}, None, None)
    exported = torch.export.export(Layer(), (randn(3, 40), *others), dynamic_shapes=shapes).module()
    for x in (randn(3, 40), randn(70, 40)):
        assert torch.equal(compiled(x, *others), expected := Layer()(x, *others))
        assert torch.equal(exported(x, *others), expected)
    assert len(launches) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"weight": None}, "weight must be a tensor"),
        (lambda: {"weight": randn(8, 41)}, r"shapes \(..., in\) and \(out, in\)"),
        (
            lambda: {"weight": randn(8, 40, dtype=F16)},
            "weight must be torch.float32 as input is, int8, fp8 or a whole Quantized",
        ),
        (lambda: {"weight": torch.empty(8, 40, device="meta")}, "weight must be on input's device"),
        (lambda: {"input": quantized(3, 40), "weight": quantized(8, 40)}, "or a Quantized"),
        (lambda: {"bias": randn(9)}, r"bias must have the shape \(8,\)"),
        (lambda: {"weight_scale": randn(8, 2)}, "weight_scale must have the shape"),
        (lambda: {"activation": "tanh"}, "activation must be one of"),
        (lambda: {"out_dtype": torch.int8}, "out_dtype must be"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wn.linear(**{"input": randn(3, 40), "weight": randn(8, 40), **change()})


@pytest.mark.parametrize(
    ("dtype", "k", "target", "reason"),
    [
        (torch.float8_e4m3fn, 64, "sm_80", "sm_80 has no matrix instruction for float8_e4m3fn"),
        (torch.float8_e4m3fn, 64, "gfx1100", "gfx1100 has no matrix instruction for float8_e4m3fn"),
        (torch.float8_e4m3fnuz, 64, "gfx950", "gfx950 has no matrix instruction for float8_e4m3fnuz"),
        (torch.float8_e4m3fnuz, 64, "gfx942", None),
        (torch.int8, 2**17, "sm_90", "a sum of 131,072 int8 products could overflow int32"),
    ],
)
def test_a_target_that_cannot_run_a_gemm_says_why(dtype, k, target, reason):
    data = torch.empty(4, k, dtype=dtype, device="meta")
    input = dataclasses.replace(wn.quantize(torch.empty(4, k, device="meta"), wn.Quant(dtype)), data=data)
    assert wn.plan(wn.linear, input, data, target=target).reason == reason


@pytest.mark.skipif(ON_GPU, reason="only the interpreter can run another GPU's waves")
@each_size
def test_amd_tiles_and_fnuz_values(m, k, n):
    with planning_for(TARGETS["gfx942"]):
        input = wn.quantize(randn(m, k), wn.Quant(torch.float8_e4m3fnuz))
        check(input, quantized(n, k, dtype=torch.float8_e4m3fnuz))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [24, 64, 128, 256, 2048])
def test_converted_weights_while_every_matrix_unit_is_busy(m):
    input, weight = randn(m, 4096, dtype=BF16), quantized(8192, 4096)
    check(input, weight)
    assert torch.equal(wn.linear(input, weight), wn.linear(input, weight))


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_more_than_2_to_the_31_elements(room):
    input, weight = torch.randn(2**23 + 3, 256, device=DEVICE, dtype=BF16), randn(256, 256, dtype=BF16)
    last = wn.linear(input, weight)[-200:]
    assert_as_accurate(last, F.linear(input[-200:], weight), F.linear(input[-200:].double(), weight.double()))
