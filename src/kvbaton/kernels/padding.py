"""Sizes that are padded to whole tiles, words or pages."""


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
