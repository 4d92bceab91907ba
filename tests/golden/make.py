"""Writes the installed release's files, for test_released_files.py. In tests/, on the oldest supported torch:

    TRITON_INTERPRET=1 python -m golden.make

A release's files are never regenerated: they stand for what its users have stored, so a test that
fails on them has found a break. A new release gets a folder of its own.
"""

import dataclasses
import json
import os
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import wavenorm as wn
from golden import GatedBlock, HandWrittenNorm, interface, train_and_evaluate, tunings
from wavenorm.compat import aiter

# A case of `wavenorm tune`, and how the names of its forward and backward variants start.
TUNED = (
    (("rms", (4096, 1024), False, "bfloat16"), "threads", "threads"),
    (("layer", (8192, 768), False, "float16"), "rows", "programs"),
    (("add_rms", (4096, 4096), False, "float32"), "prefetch", "stages"),
    (("group_silu", (2, 128, 256, 256), True, "bfloat16"), "threads", "threads"),
    (("batch", (64, 64, 56, 56), True, "bfloat16"), "splits", "stages"),
    (("instance", (16, 256, 32, 32), False, "float16"), "threads", "threads"),
    (("rms", (512, 131072), False, "bfloat16"), "no team", "no team"),
)


def trained(module, *shape, **keywords):
    """Return a module with random parameters, a call of it, and the call's results."""
    for parameter in module.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5)
    arguments = torch.randn(shape), {name: torch.randn(each) for name, each in keywords.items()}
    train_and_evaluate(module, arguments)
    state = {name: each.clone() for name, each in module.state_dict().items()}
    results = [each.clone() for each in train_and_evaluate(module, arguments)]
    module.load_state_dict(state)
    return {"module": module, "class": type(module).__name__, "arguments": arguments, "results": results}


def modules():
    nn, image, last = wn.nn, (2, 4, 3, 3), torch.channels_last
    layer = nn.LayerNorm(4, dim=1, activation="gelu", memory_format=last, out_dtype=torch.float32)
    rms = nn.RMSNorm(
        8, 1e-6, num_groups=2, weight_offset=1.0, round_before_weight=True, gate_activation="sigmoid"
    )
    return [
        trained(layer, *image),
        trained(rms, 3, 8, gate=(3, 8)),
        trained(nn.RMSNorm(8, gate_first=True), 3, 8, gate=(3, 8), mod_scale=(1, 8), mod_shift=(1, 8)),
        trained(nn.GroupNorm(2, 4, activation="silu", memory_format=last), *image, input_bias=(2, 4)),
        trained(nn.BatchNorm1d(4, momentum=None, activation="leaky_relu"), 6, 4),
        trained(nn.BatchNorm2d(4, momentum=0.3, activation="relu"), *image, post_residual=image),
        trained(nn.BatchNorm3d(4, 1e-3, affine=False, activation="relu6"), *image, 2),
        trained(nn.SyncBatchNorm(4, activation="sigmoid"), *image),
        trained(nn.InstanceNorm1d(4, activation="gelu_tanh"), 2, 4, 6),
        trained(nn.InstanceNorm2d(4, affine=True, track_running_stats=True, memory_format=last), *image),
        trained(nn.InstanceNorm3d(4, affine=True, activation="silu"), *image, 2),
    ]


def patched():
    nn = torch.nn
    norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(8), nn.RMSNorm(8)
    models = nn.Sequential(*norms, HandWrittenNorm(8)), nn.Sequential(nn.GroupNorm(2, 4))
    for model, preserve_format in zip(models, (True, False), strict=True):
        assert len(wn.patch(model, preserve_format=preserve_format).patched) == len(model)
    return [trained(model, 2, 4, 3, 8) for model in models]


def blocks():
    wn.patch(model := GatedBlock(8), fuse=True)
    return trained(model, 3, 8)


def quantized():
    input, residual = torch.randn(2, 3, 63)
    quants = (
        wn.Quant(torch.int8, scale_dtype=torch.float16, amax_limit=2.0, qmax=100),
        wn.Quant(torch.int8, static_scale=torch.tensor(0.05)),
        wn.Quant(torch.float8_e4m3fn, group_size=16, scale_layout="column"),
        wn.Quant(torch.float8_e4m3fnuz, static_scale=0.25),
        dataclasses.replace(wn.MXFP8, scale_layout="blocked"),
        wn.MXFP4,
        dataclasses.replace(wn.MXFP4, scale_layout="swizzled", scale_rounding="even"),
        dataclasses.replace(wn.NVFP4, tensor_scale=0.01),
        wn.Quant(torch.int4, group_size=16),
        wn.Quant(torch.float8_e4m3fn, group_size="tensor"),
    )
    options = {"residual": residual, "keep_output": True}
    results = [wn.rms_norm_quant(input, 63, quant=each, **options) for each in quants]
    cases = [(quant, each, each.dequantize()) for quant, each in zip(quants, results, strict=True)]
    return {"input": input, "options": options, "cases": cases, "constants": (wn.MXFP4, wn.MXFP8)}


class Inference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.layer = wn.nn.BatchNorm1d(4, activation="relu"), wn.nn.LayerNorm(32)

    def forward(self, input, weight):
        hidden = self.layer(self.batch(input))
        codes = wn.rms_norm_quant(hidden, 32, quant=wn.Quant(torch.int8), residual=input)
        return codes, wn.linear(hidden, weight, activation="gelu")


class Decoding(torch.nn.Module):
    """RoPE, a GLU, the caller's buffers, two norms at once and a packed weight."""

    def forward(self, input, weight):
        rope = wn.Rope(weight[:4, :16], weight[4:8, :16], interleaved=True, head_dim=16)
        hidden, query, key = wn.rms_norm(input, 32, rope=rope), input.clone(), input.clone()
        aiter.fused_qk_rmsnorm(query, None, hidden, weight[0], 1e-6, None, key, None, input, weight[1])
        packed = wn.quantize(weight, wn.Quant(torch.int4, group_size=16))
        return wn.glu(wn.linear(input, packed), limit=2.0), query, key


class Dequantizing(torch.nn.Module):
    def forward(self, input, codes):
        return (input @ codes.float().T * 0.01).relu()


class Traceable(torch.nn.Module):
    """Each kind of call that `torch.fx.symbolic_trace` records."""

    def __init__(self):
        super().__init__()
        self.batch, self.layer = wn.nn.BatchNorm1d(4, momentum=None), wn.nn.LayerNorm(32, activation="gelu")

    def forward(self, input, weight):
        hidden, total = wn.add_rms_norm(
            self.layer(self.batch(input)), input, 32, weight[0], weight_offset=1.0
        )
        both = wn.layer_norm_quant(hidden, 32, quant=wn.Quant(torch.int8), residual=total, keep_output=True)
        scale = wn.quantize(hidden, wn.Quant(torch.int8, group_size=16), smooth_scale=weight[1]).scale
        return both.scale, both.residual, both.output, scale, wn.group_norm(total, 2, activation="silu")


def traced():
    graph, arguments = torch.fx.symbolic_trace(Traceable()), (torch.randn(2, 4, 32), torch.randn(2, 32))
    with torch.no_grad():
        return {"graph": graph, "arguments": arguments, "results": graph(*arguments)}


def training(input, weight):
    """A traced step holds the backward operators."""
    leaves = input.detach().requires_grad_(), weight.detach().requires_grad_()
    hidden = wn.group_norm(leaves[0], 2, activation="silu")
    output, _ = wn.add_layer_norm(hidden, leaves[0], 32, leaves[1])
    return output.detach(), *torch.autograd.grad(output, leaves, input.cos())


@torch.no_grad()
def export(module, arguments, path, rewrites=False):
    program = torch.export.export(module, arguments)
    program = wn.rewrite(program, options={"fuse": "always"}) if rewrites else program
    for node in program.graph.nodes:
        # These hold the paths of source files.
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, path.with_suffix(".pt2"))
    torch.save({"arguments": arguments, "results": pytree.tree_leaves(module(*arguments))}, path)


def tune(folder):
    """Store choices as `wavenorm tune` does, without the timing."""
    os.environ["WAVENORM_CACHE_DIR"] = str(folder)
    target = tunings.present_h100(folder)
    for case, *starts in TUNED:
        offered = target.tuner.offered = {}
        tunings.passes(target, *case)
        for (kind, names), start in zip(offered.items(), starts, strict=True):
            target.tuner.keep(kind, next(name for name in names if name.startswith(start)), [case])
    for lock in folder.glob("*.lock"):
        lock.unlink()


def main():
    folder = Path(__file__).with_name(wn.__version__)
    folder.mkdir()
    torch.manual_seed(0)
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in interface.describe().items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for make in (modules, patched, blocks, quantized, traced):
        torch.save(make(), folder / f"{make.__name__}.pt")
    input, weight = torch.randn(2, 4, 32), torch.randn(16, 32) / 4
    export(Inference(), (input, weight), folder / "inference.pt")
    export(make_fx(training)(input, weight[0]), (input, weight[0]), folder / "training.pt")
    export(Decoding(), (input, weight), folder / "decoding.pt")
    export(Dequantizing(), (input, (100 * weight).to(torch.int8)), folder / "rewritten.pt", rewrites=True)
    tune(folder / "tuning")


if __name__ == "__main__":
    main()
