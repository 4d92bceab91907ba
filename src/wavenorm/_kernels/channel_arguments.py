"""What the channel planner hands to its kernels. `arguments` has the conventions."""

from typing import NamedTuple

from wavenorm._kernels.arguments import Axes, Operand


class ChannelSpace(NamedTuple):
    """The index space of a channel kernel: for each sample, `rows` rows of `width` columns.

    A row is a channel and a column is a position. BatchNorm has one sample, whose positions take in
    the batch. Where planes are small, `spread` neighbouring rows are the pixels of one channel.
    """

    rows: int
    spread: int
    columns: Axes
    width: int
    # It divides `rows`.
    UNIT: int


class ChannelSteps(NamedTuple):
    """The steps of a channel norm that no tensor's presence implies.

    A *set* is the values behind one statistic: `members` neighbouring channels of a sample.
    """

    activation: str
    members: int
    # Whether the running statistics stand in for the input's own.
    frozen: bool
    # Whether the launch merges, beside the tile's `measure` and `apply`. Its tile then gives each
    # set `slots` rows, a power of two, and takes the members in `turns` turns.
    merge: bool
    slots: int
    turns: int
    # Whether one tile holds all of a program's values from the first step to the last.
    held: bool


class ChannelForwardTensors(NamedTuple):
    """Operands of `channel_forward`.

    `partials` holds (count, mean, squares) for each split of each row. The running statistics are
    read from `running_*`, and each sample's share of their new values goes to `next_*`.

    Where ranks share a batch, a merge stores this rank's moments in `share`. The next merge has the
    ranks for its splits, and stores in `total` how many values they hold together.
    """

    input: Operand | None = None
    post_residual: Operand | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    input_bias: Operand | None = None
    mod_scale: Operand | None = None
    mod_shift: Operand | None = None
    running_mean: Operand | None = None
    running_var: Operand | None = None
    batches: Operand | None = None
    partials: Operand | None = None
    output: Operand | None = None
    mean: Operand | None = None
    rstd: Operand | None = None
    variance: Operand | None = None
    next_mean: Operand | None = None
    next_var: Operand | None = None
    share: Operand | None = None
    total: Operand | None = None


class ChannelBackwardTensors(NamedTuple):
    """Operands of `channel_backward`, whose formula names `drift` and `stretch`.

    `partials` holds (sum(grad_z), sum(grad_z * x)) for each split of each row.
    """

    input: Operand | None = None
    grad_output: Operand | None = None
    post_residual: Operand | None = None
    output: Operand | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    input_bias: Operand | None = None
    mod_scale: Operand | None = None
    mod_shift: Operand | None = None
    mean: Operand | None = None
    rstd: Operand | None = None
    partials: Operand | None = None
    drift: Operand | None = None
    stretch: Operand | None = None
    grad_input: Operand | None = None
    grad_post_residual: Operand | None = None
    grad_weight: Operand | None = None
    grad_bias: Operand | None = None
    grad_input_bias: Operand | None = None
    grad_mod_scale: Operand | None = None
    grad_mod_shift: Operand | None = None
