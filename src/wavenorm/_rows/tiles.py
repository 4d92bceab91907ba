"""tmp"""
from typing import NamedTuple
from wavenorm._rows.problem import RowProblem
from wavenorm._target import Target

class Tiling(NamedTuple):
    rows: int
    block: int
    chunks: int
    warps: int
    segment_width: int
    stages: int = 1
    programs_per_unit: float = 1
    peel: bool = False
    knob: int = 0

def ceil_div(a, b): return -(-a // b)
def pow2(n): return 1 << (n - 1).bit_length()

def forward_tiling(problem, target):
    w = problem.width
    if problem.strided:
        return Tiling(64, 32, min(4, ceil_div(w, 32)), 4, max(256, pow2(ceil_div(w, 128))) if w > 128 else w)
    if w > 16384:
        return Tiling(1, 4096, 2, 16, w if w < 70000 else 32768)
    block = min(1024, pow2(w))
    return Tiling(max(1, 2048 // pow2(w)), block, ceil_div(w, block), 4, w)

def backward_tiling(problem, target):
    w = problem.width
    if problem.strided:
        c = min(4, ceil_div(w, 32))
        return Tiling(64, 32, c, 8, c * 32, 3, 2)
    if w > 16384:
        return Tiling(1, 2048, 2, 8, 4096, 3, 2)
    block = min(2048, pow2(w))
    return Tiling(max(1, 4096 // pow2(w)), block, ceil_div(w, block), 8, w, 3, 2, w % 8 != 0 and w > 32)

def sum_tiling(depth, size):
    return (8, 512, 4) if depth <= 32 else (256, 16, 4)
