"""Waits that Triton has no name for. Each exists only on some of NVIDIA's GPUs."""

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


@triton.jit
def drain_products() -> None:
    """Wait until Hopper's matrix instructions are done with their operands.

    Triton 3.6 to 3.8 let a loop overwrite an operand that these still read, if it is in registers or has
    a second reader, which gives wrong sums: https://github.com/triton-lang/triton/issues/9433.
    """
    _control("wgmma.wait_group.sync.aligned 0; // $0")
