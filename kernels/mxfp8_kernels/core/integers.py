"""Rounding of sizes, on the host."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    """The smallest power of two that is at least n. Triton's own costs microseconds a call."""
    return 1 << (n - 1).bit_length()
