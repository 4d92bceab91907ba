"""A channel norm's options, as the user gives them and once they are checked."""

from typing import Any, NamedTuple

import torch


class Options(NamedTuple):
    """A call's arguments that are not operands. `kind` is "batch", "group" or "instance"."""

    kind: str
    num_groups: Any
    training: Any
    momentum: Any
    eps: Any
    activation: Any
    out_dtype: Any
    memory_format: Any
    # Whether other ranks hold more of the batch, so that this share may be of any size.
    shared: bool = False


class ChannelNorm(NamedTuple):
    """What to compute. Stored graphs hold these names and rely on these defaults."""

    # Whether statistics span the batch.
    reduce_batch: bool
    # None gives each channel statistics of its own.
    groups: int | None
    use_running_stats: bool
    eps: float
    activation: str | None
    out_dtype: torch.dtype
    memory_format: torch.memory_format
    # None leaves the running statistics as they are.
    momentum: float | None = None
    # Whether forward also stores the unbiased variance, for a caller who moves them.
    gives_variance: bool = False

    def statistics_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the shape of `mean` and `rstd` for an input's: (samples, groups)."""
        return 1 if self.reduce_batch else shape[0], shape[1] if self.groups is None else self.groups
