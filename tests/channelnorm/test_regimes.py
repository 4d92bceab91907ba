"""The channel kernels against float64, in every regime, layout and dtype."""

import pytest
import torch
from support import BF16, F16, F32, as_leaf, assert_accurate, channels_last, each_dtype, leaf, randn
from support.channels import (
    REGIMES,
    call_for,
    each_format,
    each_kind,
    each_regime,
    fusions,
    image,
    in_regimes,
    running,
)

import wavenorm as wn
from wavenorm._core.activations import ACTIVATIONS


def check(kind, input, dtype=F32, **others):
    function, arguments = call_for(kind, input, dtype, **others)
    assert_accurate(function, **arguments)


@each_regime
def test_plain(kind, shape, last):
    check(kind, image(shape, last))


@each_regime
def test_every_fusion(kind, shape, last):
    input = image(shape, last, BF16)
    check(kind, input, activation="silu", **fusions(kind, input))


@each_kind
@each_format
@pytest.mark.parametrize(
    "shape",
    [(6, 4, 1, 1), (4, 6, 7, 7), (3, 1, 9, 8), (2, 3, 16, 16), (2, 10, 33), (2, 8, 3, 4, 5), (1, 130, 2, 3)],
    ids=str,
)
def test_shapes(kind, shape, last):
    if kind == "instance" and shape[2:] == (1, 1):
        shape = (*shape[:3], 2)
    check(kind, image(shape, last, BF16))


@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("shape", [(2, 8), (37, 50), (3, 4100)], ids=str)
def test_a_matrix(kind, shape):
    check(kind, image(shape))


@each_format
@pytest.mark.parametrize(("channels", "groups"), [(12, 1), (12, 12), (30, 3), (64, 32), (1280, 2)])
def test_group_counts(channels, groups, last):
    check("group", image((2, channels, 4, 6), last, F16), num_groups=groups)


@pytest.mark.split
def test_more_members_than_one_merging_tile_holds():
    check("group", image((1, 4500, 1, 2), True, BF16), num_groups=1, input_bias=leaf(4500))


@each_kind
@each_dtype
def test_parameters_and_running_statistics_in_the_inputs_dtype(kind, dtype):
    check(kind, image((3, 8, 4, 4), dtype=dtype), dtype)


@each_kind
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, F32), (F32, F16)], ids=str)
def test_out_dtype_and_memory_format(kind, dtype, out_dtype):
    options = {"out_dtype": out_dtype, "memory_format": torch.channels_last}
    function, arguments = call_for(kind, image((3, 8, 4, 4), dtype=dtype), **options)
    assert_accurate(function, **arguments)
    output = function(**arguments)
    assert (output.dtype, output.stride()) == (out_dtype, (128, 1, 32, 8))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True])
def test_activations(activation, residual):
    input = image((4, 6, 8, 8))
    options = {"post_residual": as_leaf(3 * randn(4, 6, 8, 8))} if residual else {}
    check("batch", input, activation=activation, **options)


@pytest.mark.parametrize(
    ("activation", "dtype"), [(None, F32), ("relu", BF16), ("relu", F16), ("leaky_relu", BF16)], ids=str
)
@pytest.mark.split
def test_a_residual_in_split_sets(activation, dtype):
    shape = REGIMES["split"][1]
    check("batch", image(shape, dtype=BF16), activation=activation, post_residual=leaf(*shape, dtype=dtype))


@in_regimes("single-pass", "split-last")
@pytest.mark.parametrize("leading", [(), (1,), None], ids=["channels", "one", "padded"])
def test_the_shapes_of_modulation(kind, shape, last, leading):
    sizes = (*shape[:2], 1, 1) if leading is None else (*leading, shape[1])
    tensors = {name: leaf(*sizes, dtype=BF16) for name in ("input_bias", "mod_scale", "mod_shift")}
    check("group", image(shape, last, BF16), **tensors)


def test_modulation_that_is_a_chunk_of_one_projection():
    scale, shift = map(as_leaf, randn(3, 24, 1, 1).chunk(2, dim=1))
    check("group", image((3, 12, 4, 4)), mod_scale=scale, mod_shift=shift, weight=None, bias=None)


@each_regime
def test_evaluation(kind, shape, last):
    input = image(shape, last, BF16)
    if kind == "instance":
        check(kind, input, use_input_stats=False)
    else:
        check("batch", input, training=False, activation="relu", **fusions("batch", input))


@each_kind
@pytest.mark.parametrize(
    "view",
    [
        lambda: randn(3, 12, 6, 8)[:, 2:10],
        lambda: channels_last(randn(3, 12, 6, 8))[:, 2:10],
        lambda: randn(3, 8, 9, 16)[:, :, 1:7, ::2],
        lambda: randn(8, 8, 6, 3).permute(3, 1, 2, 0),
        lambda: randn(1, 8, 6, 8).expand(3, 8, 6, 8),
        lambda: randn(1153)[1:].view(3, 8, 6, 8),
    ],
    ids=["channels", "channels-last", "cropped", "batch-last", "expanded", "unaligned"],
)
def test_views(kind, view):
    check(kind, as_leaf(view()))


@pytest.mark.parametrize("kind", ["batch", "instance"])
def test_parameters_and_running_statistics_with_gaps(kind):
    packed = randn(8, 4).abs()
    others = packed[:, 2:].clone()
    buffers = dict(zip(running(8), packed.unbind(1), strict=False))
    check(kind, image((3, 8, 4, 4)), weight=as_leaf(randn(16)[::2]), **buffers)
    assert torch.equal(packed[:, 2:], others)


@each_regime
@pytest.mark.parametrize("layout", ["other", "broadcast"])
def test_a_gradient_with_strides_of_its_own(kind, shape, last, layout):
    function, arguments = call_for(kind, image(shape, last, BF16), activation="sigmoid")
    grad = image(shape, not last, BF16).detach() if layout == "other" else randn(1, dtype=BF16).expand(shape)
    assert_accurate(function, **arguments, grads=[grad])


@each_regime
def test_a_large_mean_does_not_cancel(kind, shape, last):
    input = randn(*shape) + 1e4
    check(kind, as_leaf(channels_last(input) if last else input))


@each_kind
def test_a_constant_input_gives_the_bias(kind):
    function, arguments = call_for(kind, torch.full_like(randn(2, 4, 8, 8), 3.0))
    assert torch.equal(function(**arguments), arguments["bias"].view(4, 1, 1).expand(2, 4, 8, 8))


@in_regimes("single-pass", "split-last")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_special_value_spoils_only_its_own_set(kind, shape, last, value):
    input = image(shape, last).detach()
    input[1, 0, 2, 3] = value
    expected = torch.zeros_like(input, dtype=torch.bool)
    expected[1, : shape[1] // 2] = True
    assert torch.equal(wn.group_norm(input, 2).isnan(), expected)


def test_a_lone_image_stays_channels_last_whatever_its_batch_stride():
    # As attention over its pixels leaves it.
    input = image((1, 8, 3, 4), last=True).detach().as_strided((1, 8, 3, 4), (8, 1, 32, 8))
    output = wn.group_norm(input, 2)
    assert output.stride() == (96, 1, 32, 8)
    torch.testing.assert_close(output, torch.group_norm(input, 2))
