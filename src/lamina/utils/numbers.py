"""Integer rounding."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """The smallest that is at least `value`."""
    return 1 << (value - 1).bit_length()


def previous_power_of_two(value: int) -> int:
    """The largest that is at most `value`."""
    return 1 << (value.bit_length() - 1)
