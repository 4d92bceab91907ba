"""One row norm as values: its tensors, and its options once they are checked."""

from typing import Generic, NamedTuple, TypeVar

import torch

_T = TypeVar("_T")


class Inputs(NamedTuple, Generic[_T]):
    """The tensors of a call, or something about each of them."""

    input: _T
    residual: _T | None
    weight: _T | None
    bias: _T | None
    input_bias: _T | None
    mod_scale: _T | None
    mod_shift: _T | None
    gate: _T | None
    post_residual: _T | None


# These have the input's rank, where the other parameters end with its normalized axes.
MODULATION = ("mod_scale", "mod_shift")
PARAMETERS = ("weight", "bias", "input_bias", *MODULATION)


class RowNorm(NamedTuple):
    """What to compute, with every default filled in. The ops take these fields in this order."""

    centred: bool
    # The normalized axes are range(start, stop).
    start: int
    stop: int
    groups: int
    eps: float
    weight_offset: float
    rounding: torch.dtype | None
    activation: str | None
    gate_first: bool
    gate_activation: str
    sum_dtype: torch.dtype
    out_dtype: torch.dtype
    memory_format: torch.memory_format

    def bends(self, gated: bool) -> bool:
        """Return whether an activation or a gate follows the affine steps, so that backward repeats those."""
        return self.activation is not None or (gated and not self.gate_first)


class Request(NamedTuple):
    """What backward is asked for: a flag for each of `Inputs`, and the dtypes that were added.

    `bends` is `RowNorm.bends`. Without it, the post-residual's gradient is the output's.
    """

    needed: tuple[bool, ...]
    input_dtype: torch.dtype
    residual_dtype: torch.dtype | None
    bends: bool

    @property
    def from_sum(self) -> bool:
        """Whether forward stored a residual sum, which backward then reads as its "input"."""
        return self.residual_dtype is not None

    def gradients(self) -> dict[str, str]:
        """Map each input that needs a gradient to the name of the tensor that holds it."""
        names = {
            name: f"grad_{name}" for name, needed in zip(Inputs._fields, self.needed, strict=True) if needed
        }
        if "input" in names and "residual" in names and self.input_dtype == self.residual_dtype:
            names["residual"] = names["input"]
        if "post_residual" in names and not self.bends:
            names["post_residual"] = "grad_output"
        return names
