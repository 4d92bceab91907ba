"""`wavenorm.linear`, and its family for dispatch."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavenorm._core.activations import Activation
from wavenorm._core.checks import FLOATS, check_activation, check_tensor, float_dtype
from wavenorm._core.errors import ArgumentError
from wavenorm._core.layout import Metas, dense, only, present
from wavenorm._core.schedule import Schedule
from wavenorm._core.target import Target
from wavenorm._dispatch.call import call, conformed
from wavenorm._dispatch.family import Family, Tensors
from wavenorm._gemm import packing, reference
from wavenorm._gemm.by_blas import by_blas, suits_blas
from wavenorm._gemm.capability import FP8
from wavenorm._gemm.formula import IDENTITY, SCALED, Formula, Step
from wavenorm._gemm.packing import Packing
from wavenorm._gemm.planner import plan_gemm
from wavenorm._gemm.problem import Gemm, Source, Term, allows_tf32
from wavenorm._rownorm.quant.quantized import Quantized

# In the order of a GEMM's terms. A prologue applies the scales of groups, and the epilogue those of rows.
_OPERANDS = ("input", "input_groups", "weight", "weight_groups", "input_scale", "weight_scale", "bias")
_QUANTIZED = (torch.int8, *FP8)


class Options(NamedTuple):
    """A call's other arguments, after the two settings of torch's that it follows."""

    autocast_dtype: torch.dtype | None
    tf32: bool
    activation: Any
    out_dtype: Any
    input_packing: Packing | None
    weight_packing: Packing | None


class Linear(NamedTuple):
    """What a call computes. `dtype` is that of the operands, or None if they are multiplied in 8 bits."""

    dtype: torch.dtype | None
    tf32: bool
    activation: str | None
    out_dtype: torch.dtype
    # How each operand is stored, if the kernel dequantizes it. No field may have an operand's name.
    input_packing: Packing | None = None
    weight_packing: Packing | None = None

    @property
    def packings(self) -> dict[str, Packing]:
        """Those that are set, by their operands' names."""
        return present({"input": self.input_packing, "weight": self.weight_packing})


def linear(
    input: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Apply `torch.nn.functional.linear`, to quantized values too, with scales and an activation fused in.

        output = activation((input @ weight.T) * input.scale * weight_scale + bias)

    The kernel has no backward pass, so a call that needs gradients runs plain PyTorch. With hundreds of
    rows, a quantized weight is written out as floats for BLAS, which is then faster.

    Args:
        input: Floats of shape (..., in), or a `Quantized`.
        weight: Of shape (out, in). It is a `Quantized` of any format, or has the input's dtype, int8 or fp8.
        bias: Of shape (out,).
        weight_scale: Of shape (out,) or (out, 1), or a single value. A `Quantized` brings its own.
        activation: As for `layer_norm`.
        out_dtype: By default the input's, or autocast's. For a `Quantized` it is bfloat16.
    """
    tensors, options = split_arguments(input, weight, bias, weight_scale, activation, out_dtype)
    if suits_blas(tensors, options[-1]):
        inputs, resolved = conformed(LINEAR, tensors, Options(*options))
        if inputs["input"].dtype == resolved.dtype == resolved.out_dtype:
            return by_blas(inputs, resolved.weight_packing, resolved.activation)
    return call(LINEAR, tensors, options)


def split_arguments(
    input: Any, weight: Any, bias: Any, weight_scale: Any, activation: Any, out_dtype: Any
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Return the tensors by name, and the fields of `Options`."""
    if not isinstance(weight, Tensor | Quantized):
        raise TypeError(f"weight must be a tensor or a Quantized, but got {type(weight).__name__}")
    if isinstance(weight, Quantized) and weight_scale is not None:
        raise ArgumentError("weight_scale must be None, since a Quantized weight has its own scales")
    tensors = {"input": input, "weight": weight, "weight_scale": weight_scale, "bias": bias}
    in_8_bits, packings = _multiplies_in_8_bits(input, weight), {}
    for name, each in (("input", input), ("weight", weight)):
        if isinstance(each, Quantized) and in_8_bits:
            tensors |= {name: each.data, f"{name}_scale": packing.row_scales(each)}
        elif isinstance(each, Quantized):
            parts, packings[name] = packing.split(name, each)
            tensors |= parts
    kind = tensors["weight"].device.type
    autocast = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
    tf32 = autocast is None and getattr(input, "dtype", None) == torch.float32 and allows_tf32()
    options = autocast, tf32, activation, out_dtype, packings.get("input"), packings.get("weight")
    return {name: tensors.get(name) for name in _OPERANDS}, options


def _multiplies_in_8_bits(input: Any, weight: Any) -> bool:
    if not (isinstance(input, Quantized) and packing.scales_whole_rows(input)):
        return False
    if isinstance(weight, Quantized) and not packing.scales_whole_rows(weight):
        return False
    stored = weight.data if isinstance(weight, Quantized) else weight
    return input.data.dtype in _QUANTIZED and input.data.dtype == stored.dtype


def _resolve(options: Options, inputs: Any, _to_float32: bool) -> Linear:
    check_activation(options.activation)
    input, weight = inputs["input"], inputs["weight"]
    is_quantized = options.input_packing is not None or "input_scale" in inputs
    if options.input_packing is not None:
        dtype = weight.dtype if weight.dtype in FLOATS else torch.bfloat16
    elif is_quantized:
        dtype = None
    elif input.dtype in FLOATS[:3] and options.autocast_dtype is not None:
        dtype = options.autocast_dtype
    elif weight.dtype in (input.dtype, *_QUANTIZED) or options.weight_packing is not None:
        dtype = input.dtype
    else:
        raise ArgumentError(
            f"weight must be {input.dtype} as input is, int8, fp8 or a whole Quantized, but is {weight.dtype}"
        )
    out_dtype = float_dtype(
        "out_dtype", options.out_dtype, dtype if dtype and not is_quantized else torch.bfloat16
    )
    resolved = Linear(
        dtype, options.tf32, options.activation, out_dtype, options.input_packing, options.weight_packing
    )
    _check(resolved, inputs)
    return resolved


def _check(resolved: Linear, tensors: Any) -> None:
    input, weight, packings = tensors["input"], tensors["weight"], resolved.packings
    if resolved.input_packing is None and input.dtype not in (
        _QUANTIZED if resolved.dtype is None else FLOATS
    ):
        raise ArgumentError(f"input must be floats or a Quantized, but is {input.dtype}")
    shapes = [_values_shape(name, resolved, tensors) for name in ("input", "weight")]
    if len(shapes[1]) != 2 or shapes[0][-1:] != shapes[1][1:]:
        raise ArgumentError(
            f"input and weight must have the shapes (..., in) and (out, in), "
            f"but have {shapes[0]} and {shapes[1]}"
        )
    if resolved.weight_packing is None:
        check_tensor("weight", weight, input.device, (*FLOATS, *_QUANTIZED))
    for name, each in packings.items():
        packing.check(name, each, tensors)
    n = weight.shape[0]
    scales = {"input_scale": [(*input.shape[:-1], 1)], "weight_scale": [(n,), (n, 1), (), (1,), (1, 1)]}
    for name, allowed in only(scales | {"bias": [(n,)]}, *tensors).items():
        check_tensor(name, tensors[name], input.device)
        shape = tuple(tensors[name].shape)
        if not any(shape == each for each in allowed):
            raise ArgumentError(f"{name} must have the shape {allowed[0]}, but has {shape}")


def _values_shape(name: str, resolved: Linear, tensors: Any) -> tuple[int, ...]:
    shape, stored = tuple(tensors[name].shape), resolved.packings.get(name)
    return (*shape[:-1], stored.width(tensors[name])) if stored and shape else shape


def as_gemm(resolved: Linear, tensors: Any, k: int, along_k: Mapping[str, int]) -> Gemm:
    """Return a call as a GEMM of its tensors. K is the last axis of each, or as many as `along_k` says."""

    def operand(name: str) -> Term:
        ranks = [
            (len(each.shape), along_k.get(key, 1))
            for key, each in only(tensors, name, f"{name}_groups").items()
        ]
        sources = tuple(Source((0, rank - last, last)) for rank, last in ranks)
        return Term(IDENTITY if len(sources) == 1 else SCALED, sources)

    steps, sources = [Step("input")], []
    for factor in (each.factor for each in resolved.packings.values() if each.factor is not None):
        steps += [Step("number", number=factor), Step("mul", (len(steps) - 1, len(steps)))]
    for name, op in (("input_scale", "mul"), ("weight_scale", "mul"), ("bias", "add")):
        if name in tensors:
            rank = len(tensors[name].shape)
            sources.append(Source((0, rank, 0) if name == "input_scale" else (0, 0, rank)))
            steps += [Step("input", number=len(sources)), Step(op, (len(steps) - 1, len(steps)))]
    if resolved.activation is not None:
        steps.append(Step(resolved.activation, (len(steps) - 1,)))
    epilogue = Term(Formula(tuple(steps), (len(steps) - 1,)), tuple(sources))
    dtype = resolved.dtype or tensors["input"].dtype
    return Gemm(operand("input"), operand("weight"), epilogue, k, 0, dtype, resolved.out_dtype, resolved.tf32)


def dequantized(resolved: Linear, inputs: Tensors) -> tuple[Gemm, tuple[int, ...], Tensors]:
    """Return a call as a GEMM that plain PyTorch can compute, with its output's shape and its tensors."""
    tensors = dict(inputs)
    for name, each in resolved.packings.items():
        tensors |= packing.decoded(name, each, inputs)
    return as_gemm(resolved, tensors, tensors["weight"].shape[1], {}), _shape(inputs), tensors


def _shape(tensors: Any) -> tuple[int, ...]:
    return (*tensors["input"].shape[:-1], tensors["weight"].shape[0])


def _outputs(resolved: Linear, inputs: Metas) -> Metas:
    return {"output": dense(_shape(inputs), resolved.out_dtype, inputs["input"].device)}


def _plan(resolved: Linear, inputs: Metas, outputs: Metas, target: Target) -> Schedule:
    if (scale := inputs.get("weight_scale")) is not None and scale.numel == 1:
        inputs = {**inputs, "weight_scale": scale._replace(shape=(), strides=())}
    seen, along_k, encodings = dict(inputs), {}, dict[str, str]()
    for name, each in resolved.packings.items():
        encodings |= packing.encodings(name, each)
        if (groups := f"{name}_groups") in inputs:
            seen[groups], along_k[groups] = packing.spread(inputs[groups], inputs[name], each)
    gemm = as_gemm(resolved, seen, _values_shape("weight", resolved, inputs)[1], along_k)
    return plan_gemm(gemm, seen, outputs, target, encodings=encodings)


def _reference(inputs: Tensors, resolved: Linear) -> dict[str, Tensor]:
    gemm, shape, tensors = dequantized(resolved, inputs)
    return {"output": reference.output(gemm, shape, list(tensors.values()))}


def _gradients(saved: Tensors, resolved: Linear, wanted: Collection[str]) -> dict[str, Tensor]:
    """Serve a graph that was traced without gradients and is then run with them."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        views = {name: each.view_as(each) for name, each in LINEAR.inputs(saved).items()}
        output, leaves = _reference(views, resolved)["output"], [views[name] for name in wanted]
        grads = torch.autograd.grad(output, leaves, saved["grad_output"], create_graph=create_graph)
    return dict(zip(wanted, grads, strict=True))


LINEAR = Family(
    name="linear",
    operands=_OPERANDS,
    options=Options,
    norm=Linear,
    resolve=_resolve,
    check=_check,
    autocast_op=lambda _: "aten::linear",
    forward_outputs=_outputs,
    plan_forward=_plan,
    reference=_reference,
    reference_gradients=_gradients,
)
