"""Lets a plan's next launch start up while this one still runs, on GPUs that can."""

import triton
import triton.language as tl


@triton.jit
def _control(INSTRUCTION: tl.constexpr) -> None:
    # Triton wants a result, so each instruction names one in a comment.
    tl.inline_asm_elementwise(INSTRUCTION, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def take_turn(LINK: tl.constexpr) -> None:
    """Wait until the previous launch is done, and then let the next one start.

    Every program calls this before it touches memory. A launch is then done only after all earlier ones.
    """
    if LINK.follows:
        _control("griddepcontrol.wait; // $0")
    if LINK.leads:
        _control("griddepcontrol.launch_dependents; // $0")
