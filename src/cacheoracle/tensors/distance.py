"""The one measure of how far a native tensor is from the oracle's."""

import math


def relative_l2(error_squares: float, oracle_squares: float) -> float:
    """Return the L2 norm of the error over that of the oracle, given the sum of squares of each.

    Against an oracle of zeros, no error is 0 and any error is infinite.
    """
    if not oracle_squares:
        return math.inf if error_squares else 0.0
    return math.sqrt(error_squares / oracle_squares)
