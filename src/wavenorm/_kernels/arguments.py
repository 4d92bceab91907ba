"""What a planner hands to a kernel.

Planners build these from Python numbers and kernels read them as Triton values. A field in
capitals is a compile-time constant, and so is a whole `Tile`, `Steps`, `Codec` or `Link`.

Triton only learns that a number is a multiple of 16, yet 16-byte accesses need no more than a
multiple of 8 or 4 elements. So sizes and strides come with a *unit* that divides them.
"""

from typing import Any, NamedTuple


class Operand(NamedTuple):
    """A tensor, addressed as `pointer + sum(coordinate * stride)`.

    In a plan, `pointer` is the tensor's name. The row strides cover the program's axes and then
    the row axes. A unit of 0 says that the tensor does not vary along that axis.
    """

    pointer: Any
    row_strides: tuple[int, ...]
    column_strides: tuple[int, ...]
    ROW_UNITS: tuple[int, ...]
    COLUMN_UNITS: tuple[int, ...]


class Axes(NamedTuple):
    """Axes walked by one flat index, fastest first. `UNIT` divides the first size.

    The slowest size is given as 1. Triton compiles a kernel for each class of every number in a tuple,
    and that size, which no address needs, is the one that changes with the batch.
    """

    sizes: tuple[int, ...]
    UNIT: int


class Space(NamedTuple):
    """The index space of a row kernel.

    A program's coordinates are (segment, *part, lane). The segment picks a run of columns, the
    part picks a slice of the parameters, such as a head or a group, and the lane picks rows.
    """

    programs: Axes
    rows: Axes
    columns: Axes
    width: int
    segment_width: int


class Tile(NamedTuple):
    """What a program holds at once: `chunks` blocks of `rows` by `block` values."""

    rows: int
    block: int
    chunks: int
    # Leading chunks that every row fills to the end.
    whole_chunks: int = 0
    # Whether memory is dense along the rows, and the tile axis that the columns run along. A plan
    # puts the dense direction last, and the launch transposes that for Triton 3.6.
    strided: bool = False
    axis: int = 1
    # The most neighbouring columns that a thread takes, which is what the activations allow.
    run: int = 8
    # Packed rows of an odd width start at every offset within a vector of `phases` elements. A
    # program then takes rows of one phase, and reads them through a window of whole vectors.
    phases: int = 1
    # Whether the last row's window reaches past the end of the tensor.
    overhang: bool = False
    long_offsets: bool = False
    # Whether a segment is wider than the tile.
    looped: bool = False
    # A row split into segments takes two launches: one measures and the other applies.
    measure: bool = True
    apply: bool = True
    # A power of two that holds the segment count.
    segment_slots: int = 1
    # Depth of the software pipeline over the kernel's loop.
    stages: int = 1
    # Whether forward loads the parameters before it measures, which takes registers.
    prefetch: bool = False
    # Whether backward loads its tile a second time, which frees registers.
    reread: bool = False


class Link(NamedTuple):
    """Whether a launch overlaps the one before it, and the one after. It is every kernel's last argument."""

    follows: bool = False
    leads: bool = False


class Steps(NamedTuple):
    """The steps of a row norm that no tensor's presence implies. Dtypes go by name."""

    centred: bool
    sum_dtype: str
    rounding: str
    activation: str
    gate_first: bool
    gate_activation: str


class Codec(NamedTuple):
    """The format of quantized codes and their scales. Dtypes go by name."""

    code: str
    bits: int
    mantissa: int
    exponent_bias: int
    nan: int
    # Whether the GPU has an instruction that converts to it.
    native: bool
    # Whether a finite value may exceed `qmax` times its scale by more than a rounding.
    saturates: bool
    # 0 gives the whole row one scale.
    group_size: int
    scale_dtype: str
    scale_layout: str


class Limits(NamedTuple):
    """The numbers that quantizing needs at run time."""

    qmax: float
    least_scale: float
    amax: float | None
    static_scale: float | None
    experts: int | None


class ForwardTensors(NamedTuple):
    """Operands of `row_forward`. The partials hold each segment's mean, sum of squares and peak."""

    input: Operand
    input_bias: Operand | None = None
    residual: Operand | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    mod_scale: Operand | None = None
    mod_shift: Operand | None = None
    gate: Operand | None = None
    post_residual: Operand | None = None
    output: Operand | None = None
    sum: Operand | None = None
    mean: Operand | None = None
    rstd: Operand | None = None
    partial_mean: Operand | None = None
    partial_squares: Operand | None = None
    smooth_scale: Operand | None = None
    static_scale: Operand | None = None
    expert_ids: Operand | None = None
    data: Operand | None = None
    scale: Operand | None = None
    partial_peak: Operand | None = None


class BackwardTensors(NamedTuple):
    """Operands of `row_backward`. `drift` and `stretch` are the row sums that its formula names."""

    input: Operand
    grad_output: Operand
    rstd: Operand
    mean: Operand | None = None
    input_bias: Operand | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    mod_scale: Operand | None = None
    mod_shift: Operand | None = None
    gate: Operand | None = None
    post_residual: Operand | None = None
    grad_sum: Operand | None = None
    grad_input: Operand | None = None
    grad_residual: Operand | None = None
    grad_weight: Operand | None = None
    grad_bias: Operand | None = None
    grad_input_bias: Operand | None = None
    grad_mod_scale: Operand | None = None
    grad_mod_shift: Operand | None = None
    grad_gate: Operand | None = None
    grad_post_residual: Operand | None = None
    drift: Operand | None = None
    stretch: Operand | None = None


class Partials(NamedTuple):
    """An array for `sum_partials`, `lanes * per_lane + fixed` deep, and the tile that sums it."""

    per_lane: int
    fixed: int
    DEPTH: int
    BLOCK: int
