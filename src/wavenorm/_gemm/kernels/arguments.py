"""What the planner hands to the GEMM kernel. `wavenorm._kernels.arguments` has the conventions."""

from typing import Any, NamedTuple


class AxisGroup(NamedTuple):
    """The axes that one flat index walks in a tensor, fastest first. With none, the tensor does not vary.

    The sizes leave out the slowest axis. They are constants where they do not change with the batch.
    """

    strides: tuple[int, ...]
    UNITS: tuple[int, ...]
    sizes: tuple[int, ...]
    SIZES: tuple[int, ...]


class Matrix(NamedTuple):
    """A batch of matrices. If `END` is not 0, they cover only `START` to `END` of the first index."""

    pointer: Any
    batch: AxisGroup
    first: AxisGroup
    second: AxisGroup
    START: int = 0
    END: int = 0
    # How many neighbours along K one load serves: the two in a byte, or a group that is less than a block.
    # `second` then counts in those runs.
    RUN: int = 1
    # For plain bytes: the format's mantissa bits, bias and NaN, and whether the GPU converts it, or for
    # nibbles whether it computes in 16 bits. With no mantissa it is int4 or e8m0.
    # Triton 3.6 cannot take a name here.
    CODE: tuple[int, ...] = ()
    NIBBLES: bool = False
    # Whether an NVIDIA thread has four neighbouring bytes of nibbles in a word. For wgmma it has single ones.
    IN_WORDS: bool = False


class Vector(NamedTuple):
    """A dense tensor."""

    pointer: Any


class GemmTensors(NamedTuple):
    """The inputs of each formula, and what a launch writes."""

    left: tuple[Matrix, ...]
    right: tuple[Matrix, ...]
    epilogue: tuple[Matrix, ...]
    output: Vector
    # Split-K's workspace: (split_k, accumulators, batches * M, N) and (split_k, batches * M), or None.
    partials: Any
    squares: Any


class GemmTile(NamedTuple):
    """All that is constant in a launch. Dtypes go by Triton's names."""

    block_m: int
    block_n: int
    block_k: int
    n: int
    k: int
    accumulators: int
    dtype: str
    precision: str
    eps: float | None
    # Whether the tile is transposed, so that the right operand is the matrix instruction's A.
    swap_ab: bool
    # Whether the left and the right operand need zeros written past the end of K.
    pads_left: bool
    pads_right: bool
    long_offsets: bool
    # With split-K, one launch runs the main loop over `k_steps` blocks of each split, and another the rest.
    split_k: int
    k_steps: int
    # Whether each step waits for its matrix instructions.
    waits_for_mma: bool
    # Whether the operands' loads may go straight to AMD's shared memory.
    direct_to_lds: bool
    # Whether int8 operands are truncated to bfloat16, which is exact and saves rounding in software.
    truncates: bool
    # Whether the right operand's second tensor has one scale for a block of K, which multiplies its sums.
    scales_sums: bool = False
    runs_mainloop: bool = True
    runs_epilogue: bool = True


class OperandTile(NamedTuple):
    """As much of a `GemmTile` as one operand's loads read."""

    block_n: int
    block_k: int
    n: int
    k: int
    k_steps: int
    dtype: str
    long_offsets: bool
    split_k: int = 1
    direct_to_lds: bool = False
