"""From the bytes of quantized values and scales to numbers, and from a run's one value to each of its own."""

import triton
import triton.language as tl


@triton.jit
def decode(byte: tl.tensor, CODE: tl.tuple) -> tl.tensor:
    """Return the values of bytes. `Matrix` explains `CODE`."""
    MANTISSA: tl.constexpr = CODE[0]
    BIAS: tl.constexpr = CODE[1]
    NAN: tl.constexpr = CODE[2]
    if MANTISSA == 0:
        # A power of two is bfloat16's exponent. The mantissa's top bit makes 0 a subnormal and 255 a NaN.
        # It is all integer arithmetic, since LLVM widens a product to float32 if a factor is selected.
        exponent = byte.to(tl.int32)
        bits = tl.maximum(exponent << 7, 0x40) | ((exponent + 1) >> 8 << 6)
        value = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif CODE[3]:
        value = byte.to(
            tl.float8e5 if MANTISSA == 2 else tl.float8e4nv if BIAS == 7 else tl.float8e4b8, bitcast=True
        )
    else:
        value = _small_float(byte.to(tl.int32), MANTISSA, BIAS, NAN)
    return value


@triton.jit
def _small_float(code: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, NAN: tl.constexpr) -> tl.tensor:
    """In float16's fields, a code is its value but for the exponent's bias, even if it is subnormal."""
    half = ((code & 0x7F) << (10 - MANTISSA)) | ((code & 0x80) << 8)
    value = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (15 - BIAS)
    if NAN != 0:
        value = tl.where((code if NAN == 0x80 else code & 0x7F) == NAN, float("nan"), value)
    return value


@triton.jit
def nibbles(
    byte: tl.tensor, CODE: tl.tuple, IN_WORDS: tl.constexpr, AXIS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Return the two values of each byte, the low half's first, along an axis that is twice as long.

    Both become 16-bit floats in one word, so that each instruction serves two. Nothing here rounds.
    """
    NATIVE: tl.constexpr = CODE[3]
    HALF: tl.constexpr = tl.float16 if CODE[0] == 0 and TILE.dtype == "fp16" else tl.bfloat16
    if CODE[0] == 0:
        # Each int4 plus 8 goes to bits 3 to 6 of the mantissa of 2.0.
        word = _multiply_add(byte, 0x8008, 0x40404040, IN_WORDS) & 0x40784078
    else:
        # Each e2m1's sign and magnitude go to bfloat16's fields, which leaves only the exponent's bias.
        word = (_multiply_add(byte, 0x1001, 0, IN_WORDS) & 0x000F000F) * 0x1040 & 0x81C081C0
    pairs = tl.join(word.to(tl.int16), (word >> 16).to(tl.int16)).to(HALF, bitcast=True)
    pairs = pairs.to(HALF if NATIVE else tl.float32)
    if CODE[0] == 0:
        UNITS: tl.constexpr = 2 ** (HALF.fp_mantissa_width - 4)
        pairs = pairs * UNITS - (2 * UNITS + 8)
    else:
        pairs *= 2.0**126
    return _merged(pairs if AXIS == 1 else tl.permute(pairs, (0, 2, 1)), AXIS)


@triton.jit
def _multiply_add(
    byte: tl.tensor, FACTOR: tl.constexpr, TERM: tl.constexpr, IN_WORDS: tl.constexpr
) -> tl.tensor:
    """Return `byte * FACTOR + TERM` in 32 bits. The factor has 16.

    NVIDIA's dot product of two halves with two bytes picks a byte out of its word at no cost.
    """
    if IN_WORDS:
        # $4 holds four bytes, whose results are $0 to $3. $5 is the factor and $9 the term.
        result = tl.inline_asm_elementwise(
            """{ .reg .b32 odd; shl.b32 odd, $5, 16;
            dp2a.lo.u32.u32 $0, $5, $4, $9; dp2a.lo.u32.u32 $1, odd, $4, $9;
            dp2a.hi.u32.u32 $2, $5, $4, $9; dp2a.hi.u32.u32 $3, odd, $4, $9; }""",
            "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r",
            [byte, tl.full((), FACTOR, tl.uint32), tl.full((), TERM, tl.uint32)],
            tl.uint32,
            is_pure=True,
            pack=4,
        )
    else:
        result = byte.to(tl.uint32) * FACTOR + TERM
    return result


@triton.jit
def repeated(value: tl.tensor, RUN: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Repeat each value along an axis."""
    A: tl.constexpr = value.shape[0]
    B: tl.constexpr = value.shape[1]
    return _merged(
        tl.broadcast_to(tl.expand_dims(value, AXIS + 1), (A, B, RUN) if AXIS == 1 else (A, RUN, B)), AXIS
    )


@triton.jit
def _merged(value: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Merge an axis with the next."""
    A: tl.constexpr = value.shape[0]
    B: tl.constexpr = value.shape[1]
    C: tl.constexpr = value.shape[2]
    return tl.reshape(value, (A, B * C) if AXIS == 1 else (A * B, C))
