"""Passes of the channel norms."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from wavenorm._channelnorm import functional as channels
from wavenorm._channelnorm import local_steps
from wavenorm._channelnorm.family import CHANNELS
from wavenorm._channelnorm.operands import RUNNING
from wavenorm._core.activations import ACTIVATIONS
from wavenorm._core.layout import dense, only, without
from wavenorm._core.schedule import Pass
from wavenorm._verify.candidates.grid import Arguments, like, meta, passes, sizes, sweep


def channel_options(input: Tensor) -> list[Arguments]:
    """Return the options that every channel norm takes."""
    vector = meta(input.shape[1], dtype=input.dtype)
    affine = [{"weight": each, "bias": each} for each in (vector, None)]
    return [*affine, {"out_dtype": torch.float32}, *({"activation": name} for name in ACTIVATIONS)]


def running(input: Tensor) -> Arguments:
    """Return running statistics."""
    return dict.fromkeys(RUNNING, meta(input.shape[1], dtype=torch.float32, grad=False))


def channel_norms() -> Iterator[Pass]:
    """Yield the channel norms' passes."""

    def group_options(input: Tensor) -> list[Arguments]:
        each = meta(*input.shape[:2], dtype=input.dtype)
        plain, *others = channel_options(input)
        modulation = {"mod_scale": each, "mod_shift": each}
        return [plain, modulation | {"input_bias": each}, modulation, *others]

    def batch_options(input: Tensor) -> list[Arguments]:
        added = [{"post_residual": like(input), "activation": name} for name in ("relu", "silu")]
        return channel_options(input) + added

    # For channels-first and channels-last: the channels in a group, and the sizes of a plane.
    first = [(1, sizes(20000, 40000)), (2, sizes(16, 2480, 40000, 300000)), (40, sizes(200, 400, 2480))]
    first += [(1200, sizes(40, 200))]
    last = [(members, [9, 1000, 9000]) for members in sizes(8)]
    last += [(members, [4, 40, 260]) for members in sizes(264, 4200)]
    # The count of groups sets the alignment of each sample's statistics, on which no option acts.
    for groups, (dense_axis, sets) in itertools.product((1, 2, 4, 8), ((2, first), (1, last))):
        shapes = [(2, groups * members, plane) for members, planes in sets for plane in planes]
        options = group_options if groups == 1 else lambda input: group_options(input)[:1]
        for input, given in sweep(shapes, dense_axis, options):
            yield from passes(channels.group_norm, input, groups, **given)
            # Its gradient gives backward's last launch another regime.
            bias = meta(input.shape[1], dtype=input.dtype)
            yield from passes(channels.group_norm, input, groups, **given | {"input_bias": bias})

    planes = [(3, 6, plane) for plane in sizes(16, 2480, 9000, 12000, 2**17, 180000)]
    planes += [(3, 200, plane) for plane in sizes(40)] + [(700, size, 49) for size in sizes(8)]
    pixels = [(3, size, plane) for size in sizes(8, 72) for plane in (9, 1000, 9000)]
    for input, given in itertools.chain(sweep(planes, 2, batch_options), sweep(pixels, 1, batch_options)):
        state = running(input)
        yield from passes(channels.batch_norm, input, **state, **given)
        forward, *backward = passes(channels.batch_norm, input, **state, training=True, **given)
        yield from (forward, *backward, *(across_ranks(forward, *backward) if backward else ()))
        # A traced call stores the variance, and leaves the running statistics to its caller.
        inputs, untracked = CHANNELS.untracked(forward.inputs, forward.norm)
        yield CHANNELS.forward_pass(untracked, inputs, statistics=True)
        if "post_residual" not in given:
            yield from passes(channels.instance_norm, input, **state, **given)


def across_ranks(forward: Pass, backward: Pass) -> Iterator[Pass]:
    """Yield SyncBatchNorm's steps for a BatchNorm's passes."""
    norm, input, mean = backward.norm._replace(momentum=None), forward.first, backward.inputs["mean"]
    state = only(forward.inputs, *RUNNING)
    yield local_steps.SHARE.as_pass(norm, {"input": input})
    for ranks, counter in ((2, {}), (19, {}), (19, {"batches": dense((), torch.int64, input.device)})):
        shares = dense((ranks, input.shape[1], 3), torch.float32, input.device)
        yield local_steps.MERGE.as_pass(forward.norm, {"input": shares, **state, **counter})
    yield local_steps.OUTPUT.as_pass(norm, {**without(forward.inputs, *RUNNING), "mean": mean, "rstd": mean})
    yield local_steps.INPUT_GRADIENT.as_pass(norm, {**backward.inputs, "mean_dy": mean, "mean_dy_xhat": mean})
