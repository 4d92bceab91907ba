"""`out=`: the caller's buffers, in place or not, eagerly and in compiled graphs."""

import dataclasses
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, DEVICE, EMULATED, SPLIT, each_regime, leaf, randn
from torch._inductor.utils import run_and_get_code

import wavenorm as wn
from wavenorm._dispatch import modes
from wavenorm._runtime import launch
from wavenorm.compat import aiter

INT8 = wn.Quant(torch.int8)


def gapped(like):
    """Return a buffer with gaps between its rows, and its whole memory."""
    memory = torch.zeros(
        *like.shape[:-1], (like.shape[-1] + 8) * like.itemsize, dtype=torch.uint8, device=DEVICE
    )
    return memory.view(like.dtype)[..., :-8], memory


def assert_same_bytes(actual, expected):
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (ours, theirs)))


@each_regime
@pytest.mark.parametrize("into", ["input", "gate", "post_residual"])
def test_a_residual_norm_works_in_place(shape, normalized, options, into):
    tensors = {name: randn(*shape, dtype=BF16) for name in ("input", "residual", "gate", "post_residual")}
    expected = wn.add_layer_norm(**tensors, normalized_shape=normalized, **options)
    out = tensors[into], tensors["residual"]
    found = wn.add_layer_norm(**tensors, normalized_shape=normalized, **options, out=out)
    assert (found[0] is out[0], found[1] is out[1]) == (True, True)
    assert_same_bytes(out, expected)


def test_a_split_row_works_in_place():
    shape, normalized, _ = SPLIT["split"]
    expected = wn.rms_norm(x := randn(*shape), normalized)
    assert torch.equal(wn.rms_norm(x, normalized, out=x), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("head", [2, 16, 80, 128])
def test_queries_and_keys_turn_in_place_in_a_packed_projection(head, interleaved, monkeypatch):
    qkv, rope = (
        randn(5, 3, 2, head, dtype=BF16),
        wn.Rope(randn(5, 1, head), randn(5, 1, head), interleaved=interleaved),
    )
    q, k, v = qkv.unbind(1)
    expected = wn.apply_rope(q, rope), wn.rms_norm(k, head, rope=rope), v.clone()
    monkeypatch.setattr(launch, "_allocator", None)
    wn.apply_rope(q, rope, out=q)
    wn.rms_norm(k, head, rope=rope, out=k)
    torch.testing.assert_close((q, k, v), expected)


def test_a_glu_writes_into_either_factor_or_beside_them():
    memory = randn(4, 3, 24)
    gate, up, beside = memory.unbind(1)
    expected = wn.glu(gate, up)
    assert torch.equal(wn.glu(memory[:, :2].flatten(1), out=beside), expected)
    assert torch.equal(wn.glu(gate.clone(), up, out=up), expected)
    with pytest.raises(ValueError, match="overlaps input"):
        wn.glu(memory[:, :2].flatten(1), out=gate)


@pytest.mark.parametrize(
    "quant",
    [INT8, wn.MXFP4, dataclasses.replace(wn.MXFP8, scale_layout="column")],
    ids=["int8", "mxfp4", "mxfp8"],
)
def test_quantized_results_go_into_strided_buffers_or_an_earlier_result(quant):
    def call(x, **out):
        result = wn.rms_norm_quant(x, 64, quant=quant, residual=residual, keep_output=True, **out)
        return result, (result.data, result.scale, result.residual, result.output)

    x, residual = randn(5, 64), randn(5, 64)
    (_, expected), (earlier, reused) = call(x), call(-x)
    out, memories = zip(*map(gapped, expected), strict=True)
    assert all(ours is theirs for ours, theirs in zip(call(x, out=out)[1], out, strict=True))
    assert_same_bytes(out, expected)
    assert not any(memory[:, -8:].any() for memory in memories)
    call(x, out=earlier)
    assert_same_bytes(reused, expected)
    assert_same_bytes(call(x, out=(None, out[1]))[1], expected)


@pytest.mark.skipif(bool(EMULATED), reason="it runs no kernel of its own")
@given(data=st.data())
def test_any_overlap_but_an_exact_alias_is_an_error_before_anything_is_written(data):
    def view(memory, start, strides):
        return memory.as_strided((3, 4), strides, start)

    layouts = st.tuples(st.integers(0, 12), st.sampled_from([(4, 1), (8, 1), (8, 2), (1, 3), (9, 2)]))
    first, second, memory = data.draw(layouts), data.draw(layouts), randn(48)
    places = [{*view(torch.arange(48), *each).flatten().tolist()} for each in (first, second)]
    before, expected = memory.clone(), wn.rms_norm(view(memory, *first), 4)
    if first == second or places[0].isdisjoint(places[1]):
        torch.testing.assert_close(wn.rms_norm(view(memory, *first), 4, out=view(memory, *second)), expected)
    else:
        with pytest.raises(ValueError, match="the buffer for output overlaps input"):
            wn.rms_norm(view(memory, *first), 4, out=view(memory, *second))
        assert torch.equal(memory, before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, r: wn.rms_norm(x, 8, out=randn(3, 7)), ValueError, r"output must be \(3, 8\)"),
        (
            lambda x, r: wn.rms_norm(x, 8, out=r.to(BF16)),
            ValueError,
            "must be torch.float32, but is torch.bfloat16",
        ),
        (lambda x, r: wn.rms_norm(x, 8, out=r[0].expand(3, 8)), ValueError, "may not share memory"),
        (lambda x, r: wn.rms_norm(x, 8, out=[r]), TypeError, "out must be a tensor"),
        (lambda x, r: wn.rms_norm(x, 8, r[0], out=r), ValueError, "overlaps weight"),
        (lambda x, r: wn.rms_norm(x, 8, leaf(8), out=r), ValueError, "no_grad"),
        (lambda x, r: wn.add_rms_norm(x, r, 8, out=x), TypeError, "a tuple of the buffers for output, sum"),
        (lambda x, r: wn.add_rms_norm(x, r, 8, out=(x, x)), ValueError, "output overlaps sum"),
        (lambda x, r: wn.add_rms_norm(x, x, 8, gate=r, out=(None, r)), ValueError, "sum overlaps gate"),
        (lambda x, r: wn.quantize(x, INT8, out=(r,)), ValueError, "data must be torch.int8"),
        (lambda x, r: wn.quantize(x, INT8, out=(None, x[:, :1])), ValueError, "scale overlaps input"),
        (lambda x, r: wn.quantize(x, INT8, out=(None, None, r)), ValueError, "sum, which this call does not"),
    ],
)
@pytest.mark.parametrize("disabled", ["0", "1"], ids=["kernels", "reference"])
def test_a_wrong_buffer_is_named(call, error, message, disabled, monkeypatch):
    monkeypatch.setenv("WAVENORM_DISABLE", disabled)
    x, r = randn(3, 8), randn(3, 8)
    with pytest.raises(error, match=message):
        call(x, r)
    assert (x._version, r._version) == (0, 0)


def step(x, residual, data, scale, cos):
    wn.add_rms_norm(x, residual, 64, out=(x, residual))
    wn.apply_rope(x, wn.Rope(cos, cos), out=x)
    return wn.quantize(x, wn.MXFP8, out=(data, scale)).data


def step_tensors():
    earlier = wn.quantize(randn(3, 64), wn.MXFP8)
    return randn(3, 64), randn(3, 64), earlier.data, earlier.scale.view(torch.uint8), randn(3, 64)


@pytest.mark.skipif(bool(EMULATED), reason="it runs no kernel of its own")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_writes_straight_into_the_buffers(dynamic):
    tensors = step_tensors()
    copies = [each.clone() for each in tensors]
    torch.compiler.reset()
    _, (code,) = run_and_get_code(torch.compile(step, fullgraph=True, dynamic=dynamic), *tensors)
    step(*copies)
    assert_same_bytes(tensors, copies)
    body = code.partition("def call(")[2].partition("\ndef ")[0]
    assert (body.count("= call_site_into_"), "empty_strided" in body, "copy" in body) == (
        3,
        False,
        False,
    )


@pytest.mark.skipif(bool(EMULATED), reason="it runs no kernel of its own")
def test_an_exported_program_fills_its_buffers():
    class Step(torch.nn.Module):
        forward = staticmethod(step)

    tensors = step_tensors()
    copies = [each.clone() for each in tensors]
    program = torch.export.export(Step(), step_tensors()).run_decompositions({})
    program.module()(*tensors)
    step(*copies)
    assert_same_bytes(tensors, copies)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_jit_trace_fills_its_buffers():
    def add(x, residual):
        return 2 * wn.add_rms_norm(x, residual, 8, out=(None, residual))[0]

    traced = torch.jit.trace(add, (randn(3, 8), randn(3, 8)), check_trace=False)
    x, residual = randn(3, 8), randn(3, 8)
    copy = residual.clone()
    assert_same_bytes((traced(x, residual), residual), (add(x, copy), copy))


def test_quantizing_warns_once_that_it_detaches_the_residual(monkeypatch):
    monkeypatch.setattr(modes, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wn.rms_norm_quant(randn(2, 8), 8, leaf(8), quant=INT8, residual=randn(2, 8))
        wn.rms_norm_quant(leaf(2, 8), 8, quant=INT8)
        assert [each for each in caught if each.category is UserWarning] == []
        for _ in range(2):
            wn.rms_norm_quant(leaf(2, 8), 8, quant=INT8, residual=randn(2, 8))
    (warning,) = (each for each in caught if each.category is UserWarning)
    assert (warning.filename, "no gradient" in str(warning.message)) == (__file__, True)


@pytest.mark.parametrize("in_place", [False, True])
def test_aiters_quantizing_calls_warn_of_it_too(in_place, monkeypatch):
    monkeypatch.setattr(modes, "_warned", set())
    x, residual, weight = leaf(2, 128), randn(2, 128), randn(128)
    buffers = torch.empty_like(residual, dtype=torch.int8), x, residual, residual.clone(), randn(2, 1)
    calls = (
        lambda: aiter.fused_rms_fp8_group_quant(x, weight, 1e-6, res1=residual),
        lambda: aiter.rmsnorm2d_fwd_with_add_dynamicquant(*buffers, weight, 1e-6),
    )
    with pytest.warns(UserWarning, match="no gradient"):
        calls[in_place]()


@pytest.mark.parametrize("change", [{"tensor_scale": 0.5}, {"scale_layout": "blocked"}], ids=str)
def test_an_earlier_result_must_have_the_same_format(change):
    earlier = wn.quantize(input := randn(128, 64), wn.NVFP4)
    with pytest.raises(ValueError, match="out has another"):
        wn.quantize(input, dataclasses.replace(wn.NVFP4, **change), out=earlier)


def test_an_empty_result_is_a_buffer_too():
    quant = wn.Quant(torch.int8, group_size=4, scale_layout="column_aligned")
    earlier = wn.quantize(randn(0, 8), quant)
    assert wn.quantize(randn(0, 8), quant, out=earlier).scale is earlier.scale
