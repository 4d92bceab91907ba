"""One channel norm as values: its tensors, and its options once they are checked."""

from typing import Generic, NamedTuple, TypeVar

import torch

_T = TypeVar("_T")


class Inputs(NamedTuple, Generic[_T]):
    """The tensors of a call, or something about each of them."""

    input: _T
    post_residual: _T | None
    weight: _T | None
    bias: _T | None
    input_bias: _T | None
    mod_scale: _T | None
    mod_shift: _T | None
    running_mean: _T | None
    running_var: _T | None
    # A module's count of batches, this one included. If given, the momentum is its reciprocal.
    batches: _T | None = None


PER_SAMPLE = ("input_bias", "mod_scale", "mod_shift")
PARAMETERS = ("weight", "bias", *PER_SAMPLE)
RUNNING = ("running_mean", "running_var")
# Activations whose slope depends only on a sign that their output keeps.
SIGNED = ("relu", "leaky_relu")


class ChannelNorm(NamedTuple):
    """What to compute, with every default filled in. The ops take these fields in this order."""

    # Whether statistics span the batch.
    pooled: bool
    # None gives each channel statistics of its own.
    groups: int | None
    # Whether the running statistics stand in for the input's own.
    frozen: bool
    eps: float
    activation: str | None
    out_dtype: torch.dtype
    memory_format: torch.memory_format
    # None leaves the running statistics as they are.
    momentum: float | None = None

    def statistics_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the shape of `mean` and `rstd` for an input's: (samples, groups)."""
        return 1 if self.pooled else shape[0], shape[1] if self.groups is None else self.groups


class Request(NamedTuple):
    """What backward is asked for: a flag for each of `Inputs`, and the activations' dtypes.

    `residual_dtype` is None unless an activation makes the residual's gradient differ from the output's.
    """

    needed: tuple[bool, ...]
    input_dtype: torch.dtype
    residual_dtype: torch.dtype | None

    def gradients(self) -> dict[str, str]:
        """Map each input that needs a gradient to the name of the tensor that holds it."""
        names = {
            name: f"grad_{name}" for name, needed in zip(Inputs._fields, self.needed, strict=False) if needed
        }
        if "post_residual" in names and self.residual_dtype is None:
            names["post_residual"] = "grad_output"
        return names
