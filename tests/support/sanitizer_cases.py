"""Runs each regime of one family forward and backward, for compute-sanitizer to watch."""

import dataclasses
import sys

import torch

import wavenorm as wn
from support import BF16, REGIMES, leaf, randn
from support.channels import REGIMES as CHANNEL_REGIMES
from support.channels import call_for, image, leaves
from support.channels import fusions as fusions_for
from wavenorm._channelnorm import local_steps, planner
from wavenorm._channelnorm.norm import ChannelNorm

EXTRA = [
    ((264, 1023), (1023,), {}),
    ((257, 16383), (16383,), {}),
    ((24, 16384), (16384,), {}),
    ((2, 270001), (270001,), {}),
    ((2, 2**21 + 1), (2**21 + 1,), {}),
]


def rows():
    for shape, normalized, options in [*REGIMES.values(), *EXTRA]:
        input, residual = leaf(*shape, dtype=BF16), leaf(*shape, dtype=BF16)
        weight, bias = leaf(*normalized, dtype=BF16), leaf(*normalized, dtype=BF16)
        output, _ = wn.add_layer_norm(input, residual, normalized, weight, bias, **options)
        grads = torch.autograd.grad(output, (input, weight, bias), torch.randn_like(output))
        assert all(grad.cpu().isfinite().all() for grad in grads)


TEAMS = {
    "team": ("group", (2, 70, 33, 40), False),
    "team of odd planes": ("batch", (3, 2, 181, 183), False),
    "team that loops": ("instance", (1, 2, 1100, 1100), False),
}


def channels():
    for name, (kind, shape, last) in sorted(
        (TEAMS | CHANNEL_REGIMES).items(), key=lambda item: "split" in item[0]
    ):
        if "split" in name:
            planner.whole_tiling, planner.team_tilings = lambda *_: None, lambda *_: []
        input = image(shape, last, BF16)
        function, arguments = call_for(kind, input, activation="silu", **fusions_for(kind, input))
        output = function(**arguments)
        grads = torch.autograd.grad(output, leaves(arguments), torch.randn_like(output))
        assert all(grad.cpu().isfinite().all() for grad in grads)

    # SyncBatchNorm's forward steps, as if three ranks held these parts.
    input = leaf(7, 5, 9, 9, dtype=BF16).detach()
    norm = ChannelNorm(True, None, False, 1e-5, None, BF16, torch.preserve_format, 0.1)
    untracked = norm._replace(momentum=None)
    shares = [local_steps.SHARE.run({"input": part}, untracked)["share"] for part in input.split([3, 0, 4])]
    running = {"running_mean": input.new_ones(5), "running_var": input.new_ones(5)}
    merged = local_steps.MERGE.run({"input": torch.stack(shares), **running}, norm)
    tensors = {"input": input, "mean": merged["mean"], "rstd": merged["rstd"]}
    assert local_steps.OUTPUT.run(tensors, untracked)["output"].cpu().isfinite().all()


def fusions():
    for width in (13, 1024, 32845):
        input, gate, post, residual = (leaf(2, 3, width, dtype=BF16) for _ in range(4))
        scale, shift = leaf(2, 1, width, dtype=BF16), leaf(2, 1, width, dtype=BF16)
        output = wn.layer_norm(input, width, gate=gate, mod_scale=scale, mod_shift=shift, post_residual=post)
        grads = torch.autograd.grad(output, (input, gate, scale, shift), torch.randn_like(output))
        assert all(grad.cpu().isfinite().all() for grad in grads)

        ids = torch.tensor([0, -1, 2, 1, 2**30, 0], device=input.device).view(2, 3, 1)
        for quant in (wn.Quant(torch.int8), dataclasses.replace(wn.MXFP4, scale_layout="blocked")):
            for result in (
                wn.rms_norm_quant(input, width, residual=residual, quant=quant),
                wn.quantize(input, quant, smooth_scale=scale[:, 0], expert_ids=ids),
            ):
                assert result.dequantize().cpu().isfinite().all()


def block():
    for head in (6, 80, 128):
        input, residual, token = (leaf(2, 5, 3 * head, dtype=BF16) for _ in range(3))
        scale, (cos, sin) = leaf(2, 5, 1, dtype=BF16), randn(2, 4, head // 2)
        # The last four lie outside the tables, and the results for those are not read.
        positions = torch.tensor([0, 3, 1, 2, 3, 0, 4, -1, 2**30, 2**40], device=input.device).view(2, 5)
        for interleaved in (False, True):
            rope = wn.Rope(
                cos, sin, interleaved=interleaved, head_dim=head, rotary_dim=head, positions=positions
            )
            steps = {"dropout_p": 0.5, "input_scale": scale, "mod_scale": token, "rope": rope}
            output = wn.glu(wn.apply_rope(wn.add_rms_norm(input, residual, 3 * head, **steps)[0], rope))
            grads = torch.autograd.grad(output, (input, residual, token, scale), torch.randn_like(output))
            assert all(grad[0].cpu().isfinite().all() for grad in grads)

    # One token's heads in a tile, and a team in backward.
    cos, sin = randn(2, 4, 1, 128)
    heads = wn.Rope(cos, sin, positions=positions)
    for input, rope in (leaf(2, 5, 8, 128, dtype=BF16), heads), (leaf(2, 3, 30000, dtype=BF16), None):
        output = wn.rms_norm(input, input.shape[-1], leaf(input.shape[-1], dtype=BF16), rope=rope)
        assert torch.autograd.grad(output, input, torch.randn_like(output))[0][0].cpu().isfinite().all()


{"block": block, "rows": rows, "channels": channels, "fusions": fusions}[sys.argv[1]]()
print("ran every case")
