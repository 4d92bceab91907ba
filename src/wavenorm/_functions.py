"""The table of public norms, for code that takes any of them as an argument."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from wavenorm._channelnorm import functional as channels
from wavenorm._channelnorm.family import CHANNELS
from wavenorm._core.layout import placed
from wavenorm._core.schedule import Pass
from wavenorm._dispatch import seeds
from wavenorm._dispatch.call import conformed, trained_among
from wavenorm._dispatch.family import Family, Norm, Tensors
from wavenorm._gemm import linear
from wavenorm._rownorm import functional as rows
from wavenorm._rownorm import unnormed
from wavenorm._rownorm.calls import required
from wavenorm._rownorm.family import ROWS
from wavenorm._rownorm.quant.formats import unpack
from wavenorm._rownorm.rope import description

# Each function's family, and the options that its name implies.
FUNCTIONS: dict[Callable[..., Any], tuple[Family, dict[str, Any]]] = {
    **dict.fromkeys((rows.layer_norm, rows.add_layer_norm, rows.layer_norm_quant), (ROWS, {"kind": "layer"})),
    **dict.fromkeys((rows.rms_norm, rows.add_rms_norm, rows.rms_norm_quant), (ROWS, {"kind": "rms"})),
    unnormed.quantize: (ROWS, {"kind": "none", "eps": 0.0, "keep_residual": False, "keep_output": False}),
    unnormed.apply_rope: (ROWS, {"kind": "none", "eps": 0.0, "memory_format": torch.preserve_format}),
    unnormed.glu: (ROWS, {}),
    unnormed.glu_quant: (ROWS, {"keep_output": False}),
    channels.batch_norm: (CHANNELS, {"kind": "batch"}),
    channels.group_norm: (CHANNELS, {"kind": "group", "training": True}),
    channels.instance_norm: (CHANNELS, {"kind": "instance"}),
    linear.linear: (linear.LINEAR, {}),
}


def arguments_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of a call by name."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def bind(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Family, Tensors, Norm]:
    """Check a call to one of `FUNCTIONS` without making it. Return its operands and what it computes."""
    family, implied = FUNCTIONS[function]
    given = arguments_of(function, args, kwargs) | implied
    if family is linear.LINEAR:
        tensors, options = linear.split_arguments(**given)
        return family, *conformed(family, tensors, family.options(*options))
    if "quant" in given:
        given["static_scale"], given["quant"] = unpack(given["quant"])
    elif "residual" in given:
        required(given["residual"])
    if "up" in given:
        tensors, glu = unnormed.glu_arguments(*map(given.pop, ("gate", "up", "activation", "limit")))
        given = tensors | glu._asdict() | given
    if given.get("rope") is not None or function is unnormed.apply_rope:
        tables, given["rope"] = description.unpack(given["rope"])
        given |= tables
    given = {**family.options._field_defaults, "training": given.get("use_input_stats"), **given}
    inputs, norm = conformed(family, given, family.options(*map(given.get, family.options._fields)))
    seed = {"seed": seeds.stand_in(inputs["input"].device)} if family.is_random(norm) else {}
    return family, family.inputs({**inputs, **seed}), norm


def passes_of(family: Family, tensors: Tensors, norm: Norm, kept: Collection[str] = ()) -> list[Pass]:
    """Return a bound call's forward pass, and any backward pass as `Family.backward_after` describes it."""
    trained = trained_among(tensors) if family.differentiable(norm) else ()
    wanted = tuple((name, tensors[name].dtype) for name in trained)
    forward = family.forward_pass(norm, placed(tensors), bool(wanted))
    return [forward, family.backward_after(forward, wanted, kept)] if wanted else [forward]
