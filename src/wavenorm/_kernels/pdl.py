"""Programmatic dependent launch (PDL), by which a launch starts before the previous one has ended."""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    """Wait until the previous launch is done, and then let the next one start.

    Every program calls this before it touches what that launch does. A launch is then done only after all
    earlier ones.
    """
    if PDL.waits:
        tl.extra.cuda.gdc_wait()
    if PDL.launches_dependents:
        tl.extra.cuda.gdc_launch_dependents()
