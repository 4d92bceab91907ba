"""Reduces a channel norm's shapes and strides to samples, rows and columns."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from wavenorm._channelnorm.norm import ChannelNorm
from wavenorm._channelnorm.operands import FULL_SIZE, OPERANDS
from wavenorm._core.axes import Axis, merge, run_length
from wavenorm._core.layout import VECTOR_BYTES, TensorMeta


@dataclasses.dataclass(frozen=True)
class ChannelProblem:
    """For each sample, a row for each channel and a column for each position.

    The axes hold the full-size tensors' strides. BatchNorm has one sample, and the batch among its columns.
    """

    norm: ChannelNorm
    tensors: Mapping[str, TensorMeta]
    samples: Axis
    rows: Axis
    columns: tuple[Axis, ...]
    # The rows that a channel takes, which is more than one only if it is `folded`.
    spread: int = 1

    @property
    def width(self) -> int:
        """The number of columns."""
        return math.prod(axis.size for axis in self.columns)

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self.rows.size // self.spread

    @property
    def members(self) -> int:
        """The channels behind each statistic."""
        return self.channels // (self.norm.groups or self.channels)

    @property
    def backward(self) -> bool:
        """Whether this is the backward pass."""
        return "grad_output" in self.tensors

    @property
    def stores_grad_z(self) -> bool:
        """Whether the residual's gradient is grad_z to the bit, which saves reading the output again."""
        stored = self.tensors.get("grad_post_residual")
        is_exact = stored is not None and stored.dtype == self.tensors["grad_output"].dtype
        return is_exact and self.norm.activation == "relu"

    @functools.cached_property
    def _across(self) -> list[bool]:
        """For each full-size tensor that is not broadcast, whether it is dense along the rows."""
        along = self.columns[0]
        return [
            self.rows.size > 1 and stride == 1 and (along.size == 1 or along.strides[name] != 1)
            for name, stride in self.rows.strides.items()
            if stride or along.strides[name]
        ]

    @property
    def interleaved(self) -> bool:
        """Whether some full-size tensor is dense along the rows, as a channels-last one is."""
        return any(self._across)

    @property
    def mixed(self) -> bool:
        """Whether some full-size tensors are interleaved and others are not."""
        return self.interleaved and not all(self._across)

    @property
    def itemsize(self) -> int:
        """The bytes in an element of the narrowest full-size tensor."""
        return min(self.tensors[name].dtype.itemsize for name in self.rows.strides)

    @property
    def vector(self) -> int:
        """The elements in a 16-byte access to the narrowest full-size tensor."""
        return VECTOR_BYTES // self.itemsize

    @property
    def bytes_read(self) -> int:
        """The bytes that a pass reads for each value."""
        read = (*OPERANDS, "grad_output", "output") if self.backward else OPERANDS
        return sum(self.tensors[name].dtype.itemsize for name in self.rows.strides if name in read)

    @functools.cached_property
    def run(self) -> int:
        """The most elements that one access to every full-size tensor can take."""
        axes, runs = (self.samples, self.rows, *self.columns), []
        for name, stride in self.rows.strides.items():
            fast = self.rows if self.interleaved and stride <= 1 else self.columns[0]
            if fast.strides[name]:
                runs.append(run_length(name, self.tensors[name], fast, axes, self.vector))
        return min(runs, default=1)

    def folded(self) -> "ChannelProblem | None":
        """Return BatchNorm's problem with a row for each pixel of each channel, if its planes adjoin."""
        if not self.norm.reduce_batch or len(self.columns) != 2:
            return None
        pixels, batch = self.columns
        rows = merge([self.rows, pixels])
        if len(rows) > 1 or pixels.strides["input"] != 1:
            return None
        return dataclasses.replace(self, rows=rows[0], columns=(batch,), spread=pixels.size)


def describe(norm: ChannelNorm, tensors: Mapping[str, TensorMeta]) -> ChannelProblem:
    """Return the problem for these tensors, whose names say what each one is."""
    names = [name for name in FULL_SIZE if name in tensors]
    lone = Axis(1, dict.fromkeys(names, 0))
    batch, channels, *pixels = (
        Axis(size, {name: tensors[name].strides[axis] for name in names}) if size > 1 else lone
        for axis, size in enumerate(tensors["input"].shape)
    )
    columns = merge([batch, *pixels] if norm.reduce_batch else pixels) or [lone]
    return ChannelProblem(norm, tensors, lone if norm.reduce_batch else batch, channels, tuple(columns))
