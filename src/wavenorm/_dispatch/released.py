"""The six operators that release 0.1.0 stored in exported programs, as adapters of `wavenorm::fused`.

Their schemas are frozen. Nothing new is added here, and no tracer records them for wavenorm's functions.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wavenorm._core.checks import check_activation
from wavenorm._core.layout import only, without
from wavenorm._dispatch import traced
from wavenorm._dispatch.family import FAMILIES, Norm
from wavenorm._dispatch.spec import from_fields

Arguments = dict[str, Any]

_PARAMETERS = ("weight", "bias", "input_bias", "mod_scale", "mod_shift")
ROW_OPERANDS = ("input", "residual", *_PARAMETERS, "gate", "post_residual")
CHANNEL_OPERANDS = ("input", "post_residual", *_PARAMETERS, "running_mean", "running_var")
_RESULT = "ScalarType out_dtype, MemoryFormat memory_format"
_ROW = (
    "bool centred, int start, int stop, int groups, float eps, float weight_offset, ScalarType? rounding, "
    f"str? activation, bool gate_first, str gate_activation, ScalarType sum_dtype, {_RESULT}"
)
_QUANT = (
    "bool normalize, str code, int? group_size, str scale_dtype, str scale_layout, float? static_value, "
    "float? amax_limit, float qmax, bool keep_residual, bool keep_output"
)
_CHANNEL = f"bool pooled, int? groups, bool frozen, float eps, str? activation, {_RESULT}"
_REQUEST = "Tensor rstd, bool[] needed, ScalarType input_dtype, ScalarType? residual_dtype"
# The arguments whose fields go by other names.
_RENAMED = {"pooled": "reduce_batch", "frozen": "use_running_stats", "keep_residual": "keep_sum"}


def _norm(family: str, given: Arguments) -> Norm:
    check_activation(given["activation"])
    fields = {_RENAMED.get(name, name): value for name, value in given.items()}
    if "centred" in given:
        fields["kind"] = ("layer" if given["centred"] else "rms") if given.get("normalize", True) else "none"
    if "code" in given:
        format = only(given, "group_size", "scale_dtype", "scale_layout", "amax_limit", "qmax")
        fields["format"] = {**format, "dtype": given["code"], "static_scale": given["static_value"]}
    kind = FAMILIES[family].norm
    return from_fields(kind, only(fields, *kind._fields))


def _tensors(given: Arguments) -> dict[str, torch.Tensor]:
    return {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}


def _forward(family: str, *outputs: str) -> Callable[[Arguments], Any]:
    def adapter(given: Arguments) -> Any:
        tensors, norm = _tensors(given), _norm(family, given)
        # Running statistics that are not used ask for the variance, with which the graph moves them.
        if "running_var" in tensors and not given["frozen"]:
            tensors, norm = (
                without(tensors, "running_mean", "running_var"),
                norm._replace(gives_variance=True),
            )
        found = traced.forward(FAMILIES[family], tensors, norm)
        results = [found[name] if name in found else traced.nothing(given["input"]) for name in outputs]
        return tuple(results) if len(results) > 1 else results[0]

    return adapter


def _backward(family: str, operands: Sequence[str]) -> Callable[[Arguments], Any]:
    def adapter(given: Arguments) -> list[torch.Tensor]:
        tensors = _tensors(given)
        dtypes = {name: tensors.get(name, tensors["grad_output"]).dtype for name in operands}
        dtypes["input"] = given["input_dtype"]
        if given["residual_dtype"] is not None:
            dtypes[operands[1]] = given["residual_dtype"]
            if operands[1] == "residual":
                tensors["sum"] = tensors.pop("input")
        if not given.get("bends", True):
            tensors.pop("post_residual", None)
        wanted = tuple(each for each, flag in zip(dtypes.items(), given["needed"], strict=True) if flag)
        found = traced.backward(FAMILIES[family], tensors, _norm(family, given), wanted)
        # A gradient that two operands share comes once, and one that is an argument not at all.
        distinct = {id(each): each for each in found.values() if each is not given["grad_output"]}
        return traced.padded(list(distinct.values()))

    return adapter


def _define(name: str, parameters: str, returns: str, adapter: Callable[[Arguments], Any]) -> None:
    names = re.findall(r"(\w+)(?:,|$)", parameters)
    torch.library.define(f"wavenorm::{name}", f"({parameters}) -> {returns}", tags=traced.TAGS)
    torch.library.impl(
        f"wavenorm::{name}",
        "CompositeImplicitAutograd",
        lambda *arguments: adapter(dict(zip(names, arguments, strict=True))),
    )


def _optional(*names: str) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


def define() -> None:
    """Define the six."""
    four, row = "(Tensor, Tensor, Tensor, Tensor)", f"Tensor input, {_optional(*ROW_OPERANDS[1:])}"
    _define("row_norm", f"{row}, {_ROW}", four, _forward("row_norm", "output", "sum", "mean", "rstd"))
    _define(
        "row_norm_backward",
        f"Tensor grad_output, Tensor? grad_sum, Tensor input, {_optional(*ROW_OPERANDS[2:], 'mean')}, "
        f"{_REQUEST}, bool bends, {_ROW}",
        "Tensor[]",
        _backward("row_norm", ROW_OPERANDS),
    )
    _define(
        "row_norm_quant",
        f"{row}, {_optional('smooth_scale', 'static_scale', 'expert_ids')}, {_ROW}, {_QUANT}",
        four,
        _forward("row_norm", "data", "scale", "sum", "output"),
    )
    _define(
        "channel_norm",
        f"Tensor input, {_optional(*CHANNEL_OPERANDS[1:])}, {_CHANNEL}",
        four,
        _forward("channel_norm", "output", "mean", "rstd", "variance"),
    )
    _define(
        "channel_norm_backward",
        f"Tensor grad_output, Tensor input, {_optional('post_residual', 'output', *_PARAMETERS)}, "
        f"Tensor mean, {_REQUEST}, {_CHANNEL}",
        "Tensor[]",
        _backward("channel_norm", CHANNEL_OPERANDS),
    )
    _define(
        "linear",
        f"Tensor input, Tensor weight, {_optional('input_scale', 'weight_scale', 'bias')}, "
        "ScalarType? dtype, bool tf32, str? activation, ScalarType out_dtype",
        "Tensor",
        _forward("linear", "output"),
    )
