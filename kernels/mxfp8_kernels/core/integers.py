"""Integer rounding for host code."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    """The smallest power of two >= n. `triton.next_power_of_2` costs microseconds per call."""
    return 1 << (n - 1).bit_length()
