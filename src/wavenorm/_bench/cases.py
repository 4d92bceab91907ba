"""What is measured: ops, shapes and suites."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from wavenorm._errors import ArgumentError
from wavenorm._plan import dtype_name
from wavenorm._rows.functional import add_layer_norm, add_rms_norm, layer_norm, rms_norm

EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Op:
    """A norm, and the axes of its input that it reduces."""

    function: Callable[..., Any]
    description: str
    axes: slice = dataclasses.field(default_factory=lambda: slice(-1, None))
    centred: bool = False
    residual: bool = False
    image: bool = False


OPS = {
    "rms": Op(rms_norm, "RMSNorm"),
    "layer": Op(layer_norm, "LayerNorm", centred=True),
    "add_rms": Op(add_rms_norm, "residual add, then RMSNorm", residual=True),
    "add_layer": Op(add_layer_norm, "residual add, then LayerNorm", centred=True, residual=True),
    "chan_rms": Op(rms_norm, "RMSNorm over an image's channels", slice(1, 2), image=True),
    "chan_layer": Op(layer_norm, "LayerNorm over an image's channels", slice(1, 2), centred=True, image=True),
    "hw_rms": Op(rms_norm, "RMSNorm over an image's pixels", slice(2, None), image=True),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """An op on one input."""

    op: str
    shape: tuple[int, ...]
    channels_last: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        if OPS[self.op].image and len(self.shape) not in (4, 5):
            raise ArgumentError(
                f"{self.op} needs a shape of 4 or 5 sizes, such as 8x96x56x56, but got {self.shape}"
            )
        if self.channels_last and not OPS[self.op].image:
            raise ArgumentError(f"only image ops can be channels-last, and {self.op} is not one")

    def __str__(self) -> str:
        layout = (" last" if self.channels_last else " first") if OPS[self.op].image else ""
        dtype = "" if self.dtype == torch.bfloat16 else f" {dtype_name(self.dtype)}"
        return f"{self.op} {'x'.join(map(str, self.shape))}{layout}{dtype}"

    @property
    def normalized_shape(self) -> tuple[int, ...]:
        """The sizes of the reduced axes."""
        return self.shape[OPS[self.op].axes]

    def least_bytes(self, backward: bool) -> int:
        """Return the bytes moved if each activation is read or written once."""
        activations = 4 if OPS[self.op].residual else 3 if backward else 2
        return activations * math.prod(self.shape) * self.dtype.itemsize

    def activation(self, device: torch.device) -> torch.Tensor:
        """Return a random tensor laid out like the input."""
        tensor = torch.randn(self.shape, dtype=self.dtype, device=device)
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else tensor

    def tensors(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Return random inputs that require gradients."""
        op = OPS[self.op]
        tensors = {name: self.activation(device) for name in ("input", "residual")[: 1 + op.residual]}
        for name in ("weight", "bias")[: 1 + op.centred]:
            tensors[name] = torch.randn(self.normalized_shape, dtype=self.dtype, device=device)
        return {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}

    def options(self) -> dict[str, Any]:
        """Return wavenorm's other arguments."""
        op = OPS[self.op]
        return {
            "normalized_shape": self.normalized_shape,
            "eps": EPS,
            "dim": op.axes.start if op.image else None,
        }

    def shrunk(self, elements: int) -> "Case":
        """Return the case with about that many elements. The reduced axes are the last to shrink."""
        shape = list(self.shape)
        reduced = range(len(shape))[OPS[self.op].axes]
        for axis in sorted(range(len(shape)), key=lambda axis: axis in reduced):
            shape[axis] = min(shape[axis], max(2, shape[axis] * elements // math.prod(shape)))
        return dataclasses.replace(self, shape=tuple(shape))


_QUICK = (
    Case("rms", (16384, 4096)),
    Case("layer", (65536, 768)),
    Case("add_rms", (8192, 7168)),
    Case("chan_rms", (128, 96, 56, 56)),
)
_RMS = ((524288, 128), (65536, 1024), (2048, 4096), (16384, 4096), (16384, 5120), (8192, 7168), (4096, 16384))
_LAYER = ((802816, 96), (65536, 768), (32768, 1152), (16384, 4096), (4096, 12288))
_FULL = (
    *(Case("rms", shape) for shape in (*_RMS, (1024, 65536), (256, 262144))),
    *(Case("layer", shape) for shape in _LAYER),
    Case("add_rms", (16384, 4096)),
    Case("add_rms", (8192, 7168)),
    Case("chan_rms", (128, 96, 56, 56)),
    Case("chan_rms", (128, 96, 56, 56), channels_last=True),
    Case("hw_rms", (64, 256, 56, 56), channels_last=True),
)
_EVEN_WIDTHS = (64, 80, 128, 200, 256, 384, 512, 640, 1000, 1024, 1280, 1536, 2048, 2560, 3072, 3584)
_WIDE_WIDTHS = (4096, 5120, 6144, 7168, 8192, 10240, 12288, 14336, 16384)
_UNALIGNED_WIDTHS = (65, 127, 313, 1002, 1023, 1501, 2047, 3001, 4095, 4097, 6001, 8191, 10547, 16383)
# 128 MiB of input at each width, whatever row count that makes.
_WIDTHS = tuple(
    Case(op, (2**26 // width, width))
    for op in ("rms", "layer")
    for width in sorted(_EVEN_WIDTHS + _WIDE_WIDTHS + _UNALIGNED_WIDTHS)
)
SUITES = {"quick": _QUICK, "full": _FULL, "widths": _WIDTHS}

# Small enough that the host sets the pace.
HOST_CASE = Case("rms", (8, 4096))


def cases_for(op: str, suite: str) -> list[Case]:
    """Return a suite's cases for one op. An op that it leaves out borrows its sibling's shapes."""
    for name in (op, op.replace("layer", "rms")):
        for cases in (SUITES[suite], _FULL):
            if found := [dataclasses.replace(case, op=op) for case in cases if case.op == name]:
                return found
    raise ArgumentError(f"no suite has a shape for {op}")
