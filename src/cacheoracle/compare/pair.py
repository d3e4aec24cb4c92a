"""The comparison takes the pairs that `align` makes."""

from cacheoracle.align.pair import Pair

__all__ = ["Pair"]
