"""Puts a host simulator's images in the layout that convolutions here take: channels last."""

from collections.abc import Callable

Shape = tuple[int, ...]
# From an observation's shape to the order of its axes, of which all after the second become the
# channels. `None` leaves it as it is.
Layout = Callable[[Shape], Shape | None]


def as_it_is(shape: Shape) -> None:
    return None


def channels_last(shape: Shape, stacked: bool) -> Shape | None:
    """A `Layout`. `stacked` says that the first axis is known to run over frames or colours."""
    if len(shape) == 3 and (stacked or _looks_channels_first(*shape)):
        return 1, 2, 0
    if len(shape) == 4 and _looks_channels_first(*shape[1:]):
        return 2, 3, 0, 1
    if len(shape) == 4 and (stacked or (_looks_channels_first(*shape[:3]) and shape[3] <= 4)):
        return 1, 2, 0, 3
    return None


def _looks_channels_first(first: int, second: int, third: int) -> bool:
    """Whether the last two axes are an image's sides: long, and more alike than the first two."""
    short, long = sorted((second, third))
    return short >= 8 and long / short < short / max(first, 1)
