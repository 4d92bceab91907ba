"""The variants of a channel tiling that `wavenorm tune` tries. Files store their names and the kinds."""

from collections.abc import Sequence

from wavenorm._channelnorm.problem import ChannelProblem
from wavenorm._channelnorm.tiles import Tiling, most_splits
from wavenorm._core.integers import pow2
from wavenorm._core.layout import dtype_name
from wavenorm._core.target import MAX_BLOCK_THREADS, Target


def tuned(
    default: Tiling,
    tiling: Tiling,
    teams: Sequence[Tiling],
    problem: ChannelProblem,
    target: Target,
    whole: bool,
) -> Tiling:
    """Return the variant that was measured best on this GPU, if any was. `tiling` is the one with no team."""
    if target.tuner is None:
        return default
    shapes = tiling.shape.thread_variants(target.wave, MAX_BLOCK_THREADS // 2)
    variants = {name: tiling._replace(shape=each) for name, each in shapes.items()}
    if not whole:
        variants[f"stages={tiling.stages + 1}"] = tiling._replace(stages=tiling.stages + 1)
        for count in (tiling.splits // 2, 2 * tiling.splits):
            if 1 <= count <= max(tiling.splits, most_splits(problem, tiling.shape)):
                variants[f"splits={count}"] = tiling._replace(splits=count)
    if teams:
        variants |= {"no team": tiling, **{each.shape.team_name: each for each in teams}}
    kind = [
        "whole sets" if whole else "split sets",
        "backward" if problem.backward else "forward",
        f"samples={pow2(problem.samples.size)}, rows={problem.rows.size}, members={problem.members}",
        f"width={pow2(problem.width)}, interleaved={problem.interleaved}, run={problem.run}",
        f"frozen={problem.norm.use_running_stats}, activation={problem.norm.activation}",
        *(f"{name}={dtype_name(problem.tensors[name].dtype)}" for name in sorted(problem.rows.strides)),
    ]
    return target.tuner.choose(", ".join(kind), default, variants, {})
