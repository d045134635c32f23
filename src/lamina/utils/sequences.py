"""Comparing lists of tokens, and texts."""


def common_prefix_length(a: list[int] | str, b: list[int] | str) -> int:
    low = 0
    high = min(len(a), len(b))
    if not high or a[0] != b[0]:
        return 0
    while low < high:  # A binary search: comparing slices is far quicker than a Python loop over tokens.
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
