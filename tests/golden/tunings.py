"""Plans calls for an H100 that need not be present, with its tuning file."""

import types
from unittest import mock

import torch

import wavenorm as wn
from wavenorm._core.target import device_target
from wavenorm._plan import plan_for

_H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    warp_size=32,
    shared_memory_per_multiprocessor=233472,
)


def present_h100(folder):
    """Return the target that a process would have on that GPU, with its files in a folder."""
    with (
        mock.patch.dict("os.environ", WAVENORM_CACHE_DIR=str(folder)),
        mock.patch("torch.version.hip", None),
        mock.patch("torch.cuda.get_device_properties", return_value=_H100),
    ):
        return device_target.__wrapped__(torch.device("cuda", 0))


def passes(target, op, shape, channels_last, dtype):
    """Return the launches of a case that the file lists, forward and backward."""

    def leaf(*sizes, **options):
        return torch.empty(sizes, dtype=getattr(torch, dtype), device="meta", requires_grad=True, **options)

    input = leaf(*shape, memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    row, channel = (leaf(shape[-1]),) * 2, (leaf(shape[1]),) * 2
    function, arguments, options = {
        "rms": (wn.rms_norm, (shape[-1], row[0]), {}),
        "layer": (wn.layer_norm, (shape[-1], *row), {}),
        "add_rms": (wn.add_rms_norm, (input, shape[-1], row[0]), {}),
        "group_silu": (wn.group_norm, (32, *channel), {"activation": "silu"}),
        "batch": (wn.batch_norm, (*(each.detach() for each in channel), *channel, True), {}),
        "instance": (wn.instance_norm, (None, None, *channel), {}),
    }[op]
    plan = plan_for(target, function, (input, *arguments), options)
    return {"forward": plan.launches, "backward": plan.backward.launches}
