"""The variants of a channel tiling that `wavenorm tune` tries. Files store their names and the kinds."""

from wavenorm._channels.problem import ChannelProblem
from wavenorm._channels.tiles import Tiling, most_splits
from wavenorm._integers import pow2
from wavenorm._target import MAX_BLOCK_THREADS, Target


def tuned(tiling: Tiling, problem: ChannelProblem, target: Target, whole: bool) -> Tiling:
    """Return the variant that was measured best on this GPU, if any was."""
    if target.tuner is None:
        return tiling
    rows, block, _, threads = shape = tiling.shape
    variants = {}
    if threads >= 2 * target.wave:
        variants["fewer threads"] = tiling._replace(shape=shape._replace(threads=threads // 2))
    if 2 * threads <= min(MAX_BLOCK_THREADS // 2, rows * block):
        variants["more threads"] = tiling._replace(shape=shape._replace(threads=2 * threads))
    if not whole:
        variants["more stages"] = tiling._replace(stages=tiling.stages + 1)
        if tiling.splits > 1:
            variants["fewer splits"] = tiling._replace(splits=tiling.splits // 2)
        if 2 * tiling.splits <= most_splits(problem, shape):
            variants["more splits"] = tiling._replace(splits=2 * tiling.splits)
    kind = [
        "whole sets" if whole else "split sets",
        "backward" if problem.backward else "forward",
        f"samples={pow2(problem.samples.size)}, rows={problem.rows.size}, members={problem.members}",
        f"width={pow2(problem.width)}, interleaved={problem.interleaved}, run={problem.run}",
        f"bytes={problem.bytes_read}, activation={problem.norm.activation}",
    ]
    return target.tuner.choose(", ".join(kind), tiling, variants)
