"""The few calls of the row kernels that all of AITER's entry points come down to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavenorm._core.checks import check_tensor, is_integer, real
from wavenorm._core.errors import ArgumentError
from wavenorm._dispatch.call import call
from wavenorm._dispatch.modes import warn_once
from wavenorm._rownorm.calls import DETACHED, detaches
from wavenorm._rownorm.family import ROWS
from wavenorm._rownorm.norm import Options
from wavenorm._rownorm.pair import PAIR, as_second
from wavenorm._rownorm.quant.buffers import values_shape
from wavenorm._runtime.torch_private import view_base
from wavenorm.compat._arguments import FP4, Scheme, check_input, check_like, check_type
from wavenorm.compat._buffers import (
    as_data,
    as_floats,
    as_scales,
    check_no_overlap,
    check_untracked,
    data_dtype,
)

_ALIASES = tuple((name, tuple(operands)) for name, operands in ROWS.aliases.items())


class Norm(NamedTuple):
    """A norm over the last axis. `rounded` is `round_before_weight`, and `gemma` a `weight_offset` of one."""

    kind: str
    weight: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None
    input_bias: Tensor | None = None
    rounded: int = 0
    gemma: bool = False
    gate: Tensor | None = None
    gate_first: bool = False
    gate_activation: str = "silu"

    def tensors(self, input: Tensor, **others: Tensor | None) -> dict[str, Any]:
        """Return a row op's tensors."""
        return {
            "input": input,
            "weight": self.weight,
            "bias": self.bias,
            "input_bias": self.input_bias,
            "gate": self.gate,
            **others,
        }

    def options(
        self, input: Tensor, output: Tensor | None, total: Tensor | None, scheme: Scheme | None = None
    ) -> Options:
        """Return its options, for an output and a sum with the dtypes of these."""
        return Options(
            self.kind,
            input.shape[-1:],
            self.eps,
            round_before_weight=bool(self.rounded),
            weight_offset=float(self.gemma),
            gate_first=self.gate_first,
            gate_activation=self.gate_activation,
            out_dtype=None if output is None else output.dtype,
            residual_dtype=None if total is None else total.dtype,
            keep_output=output is not None,
            quant=None if scheme is None else tuple(scheme),
        )


class Second(NamedTuple):
    """A second norm for the same call. Its result has the dtype of `like`, and goes into any `out`."""

    input: Tensor
    steps: Norm
    like: Tensor
    out: Tensor | None = None


class Results(NamedTuple):
    """What a quantizing call allocated. Quantized values and e8m0 scales are bytes."""

    data: Tensor
    scale: Tensor
    output: Tensor | None
    sum: Tensor | None
    second: Tensor | None


def run(tensors: dict[str, Any], options: Options, second: Second | None) -> Any:
    """Call the row kernels. With a second norm there are no gradients, and its result comes last."""
    if options.quant is not None and detaches(tensors, options):
        warn_once(DETACHED)
    if second is None:
        return call(ROWS, tensors, options)
    own = {"input": second.input, "weight": second.steps.weight, "output": second.out}
    return call(
        PAIR, tensors | as_second(own), (options, second.steps.options(second.input, second.like, None))
    )


def checked_rms(
    names: tuple[str, str, str], input: Tensor, weight: Any, eps: Any, gemma: bool = False
) -> Norm:
    """Return an RMSNorm, or raise an error that calls the three arguments by these names."""
    check_input(names[0], input)
    check_like(names[1], weight, input.shape[-1:], input.device)
    check_tensor(names[0], input, input.device)
    return Norm("rms", weight, real(names[2], eps), gemma=gemma)


def checked_second_rms(
    names: tuple[str, str, str], first: Tensor, input: Tensor, weight: Any, eps: Any, gemma: bool = False
) -> Norm:
    """Do the same for a second input, which has a row for each of the first one's."""
    check_input(names[0], input)
    check_like(names[0], input, (*first.shape[:-1], input.shape[-1]), first.device)
    return checked_rms(names, input, weight, eps, gemma)


def norm(input: Tensor, steps: Norm) -> Tensor:
    """Return a norm, in the input's dtype."""
    check_input("input", input)
    return call(ROWS, steps.tensors(input), steps.options(input, input, None))


def norm_into(out: Tensor, input: Tensor, steps: Norm) -> None:
    """Write a norm."""
    check_input("input", input)
    options = steps.options(input, as_floats("out", out, input), None)
    write(steps.tensors(input), options, out)


def add_norm(out: Tensor, input: Tensor, residual_in: Tensor, residual_out: Tensor, steps: Norm) -> Tensor:
    """Write a residual sum and its norm, and return the norm's buffer."""
    check_input("input", input)
    check_type("residual_in", residual_in)
    if out is residual_out:
        raise ArgumentError("out and residual_out must be different tensors, but are the same one")
    options = steps.options(
        input, as_floats("out", out, input), as_floats("residual_out", residual_out, input)
    )
    write(steps.tensors(input, residual=residual_in), options, out, residual_out)
    return out


def write(inputs: dict[str, Any], options: Options, *buffers: Tensor) -> None:
    """Write an output, and any sum, into buffers, which then carry their gradients."""
    named = dict(zip(("output", "sum"), buffers, strict=False))
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        for name, base in zip(("out", "residual_out"), map(_base, buffers), strict=False):
            if base.is_leaf and base.requires_grad:
                raise ArgumentError(
                    f"{name} is overwritten, so it may not be a leaf that requires a gradient"
                )
        tracked = any(getattr(each, "requires_grad", False) for each in (*inputs.values(), *buffers))
        # Autograd lets no function of two results change a view in place.
        if tracked and (len(buffers) == 1 or any(view_base(each) is not None for each in buffers)):
            _write_copies(inputs, options, named)
            return
    call(ROWS, {**inputs, **named}, options)


def _write_copies(inputs: dict[str, Any], options: Options, buffers: dict[str, Tensor]) -> None:
    input = inputs["input"]
    if "sum" not in buffers and _base(input) is _base(buffers["output"]):
        # With no sum to start from, backward reads the input, so nothing may write to its memory.
        input = input.clone()
    results = call(ROWS, {**inputs, "input": input}, options)
    check_no_overlap(buffers, inputs, _ALIASES)
    if "sum" in buffers:
        results, total = results
        buffers["sum"].copy_(total)
    buffers["output"].copy_(results)


def _base(tensor: Tensor) -> Tensor:
    return tensor if (base := view_base(tensor)) is None else base


def quantized(
    input: Tensor,
    steps: Norm,
    scheme: Scheme,
    *,
    residual: Tensor | None = None,
    keep_output: bool = False,
    second: Second | None = None,
    **others: Tensor | None,
) -> Results:
    """Quantize into new tensors, but for any buffers among `others`. Floats have the input's dtype."""
    options = steps.options(
        input, input if keep_output else None, None if residual is None else input, scheme
    )
    data, scale, *floats = run(steps.tensors(input, residual=residual, **others), options, second)
    output, total = (
        floats[0] if keep_output else None,
        None if residual is None else floats[1 if keep_output else 0],
    )
    return Results(data, scale, output, total, None if second is None else floats[-1])


def quantize(
    out: Tensor,
    input: Tensor,
    named_scale: tuple[str, Tensor],
    steps: Norm,
    *,
    out_name: str = "out",
    smooth: tuple[str, Tensor] | None = None,
    residual: tuple[Tensor, Tensor] | None = None,
    unquantized: Tensor | None = None,
    expert_ids: Tensor | None = None,
    group_size: int = 0,
    shuffle: bool = False,
    amax_limit: float | None = None,
    e8m0: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    second: Second | None = None,
) -> None:
    """Write quantized values and scales, and the sum and the norm's own output if they have buffers."""
    check_input("input", input)
    if not is_integer(group_size) or group_size < 0:
        raise ArgumentError(f"group_size must be a positive int, or 0 for whole rows, but got {group_size!r}")
    if expert_ids is not None and (not isinstance(expert_ids, Tensor) or expert_ids.dim() != input.dim()):
        raise ArgumentError(f"topk_ids must be a tensor of shape (tokens, choices), but got {expert_ids!r}")
    shape = values_shape(input.shape, None if expert_ids is None else expert_ids.shape)
    data, dtype = as_data(out_name, out, shape, input.device), data_dtype(out_name, out)
    scale, scale_dtype, layout = as_scales(
        *named_scale,
        shape,
        input.device,
        group_size or None,
        shuffled=shuffle,
        e8m0=e8m0 or (dtype == FP4 and group_size > 0),
    )
    if smooth is not None:
        check_type(*smooth)
        if smooth[1].shape[-1:] != input.shape[-1:]:
            raise ArgumentError(
                f"{smooth[0]} must be {input.shape[-1]} wide, but has shape {tuple(smooth[1].shape)}"
            )
    added = total = None
    if residual is not None:
        check_type("residual_in", residual[0])
        added, total = residual[0], as_floats("residual_out", residual[1], input)
    if unquantized is not None:
        as_floats("out_before_quant", unquantized, input)
    check_untracked({"residual_out": total, "out_before_quant": unquantized})

    tensors = steps.tensors(input, residual=added, smooth_scale=smooth and smooth[1], expert_ids=expert_ids)
    tensors |= {"data": data, "scale": scale, "sum": total, "output": unquantized, "num_rows": num_rows}
    scheme = Scheme(
        dtype, group_size or None, scale_dtype, layout, amax_limit=amax_limit, num_rows_factor=num_rows_factor
    )
    run(tensors, steps.options(input, unquantized, total, scheme), second)
