"""E4M3 and E8M0 conversions for use inside kernels. They match `reference` bit for bit.

Magnitudes are compared as integers, because a floating-point maximum would drop NaN.
"""

import triton
import triton.language as tl


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_byte(amax_bits: tl.tensor, RCEIL: tl.constexpr) -> tl.tensor:
    """The E8M0 scale for an amax from `magnitude_bits`, or 255 (NaN) if it is not finite."""
    exponent = (amax_bits >> 23) - 8
    if RCEIL:
        exponent += ((amax_bits & 0x7FFFFF) > 0x600000).to(tl.int32)
    return tl.where(amax_bits >= 0x7F800000, 255, tl.maximum(exponent, 0))


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    bits = tl.where(byte == 255, 0x7FC00000, tl.maximum(byte.to(tl.int32) << 23, 0x400000))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def inverse_scale(byte: tl.tensor) -> tl.tensor:
    """1 / scale, for a byte from `scale_byte`. Such a byte is at most 247, or is 255 (NaN)."""
    return tl.where(byte == 255, 0x7FC00000, (254 - byte) << 23).to(tl.float32, bitcast=True)


@triton.jit
def encode_e4m3(x: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """Converts float32 to E4M3 bytes, saturating and rounding to nearest even."""
    if HOPPER:
        byte = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        # Ampere has no FP8 conversion, and on Ada Triton's may round twice. Adding 2^20 times the
        # value's power of two makes the float32 addition round to E4M3's spacing, and leaves the
        # number of E4M3 steps in the sum's low bits.
        bits = magnitude_bits(x)
        clamped = tl.minimum(bits, 0x43E00000)
        binade = tl.maximum(clamped >> 23, 121)
        offset = ((binade + 20) << 23).to(tl.float32, bitcast=True)
        steps = (clamped.to(tl.float32, bitcast=True) + offset).to(tl.int32, bitcast=True) & 0x1F
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        byte = tl.where(bits > 0x7F800000, 0x7F, sign | (((binade - 121) << 3) + steps))
        byte = byte.to(tl.uint8)
    return byte


@triton.jit
def decode_e4m3(byte: tl.tensor) -> tl.tensor:
    """Converts finite E4M3 bytes to float32 on any GPU.

    The bits, shifted into a float16, are the value divided by 256.
    """
    bits = (byte.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def round_to_e4m3(x: tl.tensor, byte: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """The float32 value that x has after it is quantized under that E8M0 scale."""
    return decode_e4m3(encode_e4m3(x * inverse_scale(byte), HOPPER)) * scale_value(byte)
