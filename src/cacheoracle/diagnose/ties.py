"""Find out how the engine decided the near ties of a top-k, by flipping them in the reference."""

from collections.abc import Callable, Sequence

import numpy as np

from cacheoracle.diagnose.estimate import Errors, row_squares
from cacheoracle.diagnose.observations import Observation, layer_ends
from cacheoracle.diagnose.routing import Choice, Flip, Routing
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.dtypes import Array

Replay = Callable[[Routing, Sequence[Observation], Moment], Errors]  # the errors of these tensors, in a run to a stop
_TRIES_A_TIE = 8
_OFF = 2.0  # the mean square, in units of the noise, from which a row's ties are flipped
_CLOSER = 0.7  # a flip is kept if it leaves less than this share of its row's squared error


def flip_ties(routing: Routing, choice: Choice, moment: Moment, errors: Errors, replay: Replay) -> bool:
    """Flip the near ties of one top-k in the rows that are off, and keep each flip that brings its token closer.

    Return whether any was kept.
    """
    later = [each for each in errors if each.moment > moment and each.moment[1:] > moment[1:]]
    if not later:
        return False
    stop = next((each for each in later if each.axis is not None), later[0]).moment
    if stop[:2] == moment[:2]:  # a tensor of the same layer may not depend on the choice
        stop = next(iter(layer_ends(errors, stop)), stop)
    step, window = choice[0], [each for each in later if each.moment <= stop]
    rows = len(routing.baseline[choice][1])
    positions = step.start + np.arange(rows) * step.length // rows
    worst, before, tried = _worst_at(positions, errors, window), routing.flips, set[Flip]()

    def with_flips(flips: Sequence[Flip]) -> tuple[Routing, Array]:
        other = Routing(routing.sites, (*routing.flips, *flips), routing.margins)
        return other, _worst_at(positions, replay(other, window, stop), window)

    def helping(flips: Sequence[Flip], after: Array) -> list[Flip]:
        return [flip for flip in flips if after[flip[1]] < _CLOSER * worst[flip[1]]]

    for _ in range(_TRIES_A_TIE):
        if not (flips := routing.next_ties(choice, np.flatnonzero(worst > _OFF).tolist(), tried)):
            break
        tried |= set(flips)
        other, after = with_flips(flips)
        good = helping(flips, after)
        if len(flips) > 1 and any(each.axis is None for each in window):  # a recurrence hands one row's gain on
            good = [flip for flip in good if helping([flip], with_flips([flip])[1])]
        for flip in good:
            routing.flips += (flip,)
            routing.baseline[choice][1][flip[1]] = other.baseline[choice][1][flip[1]]
            worst[flip[1]] = after[flip[1]]
    return routing.flips != before


def _worst_at(positions: Array, errors: Errors, window: Sequence[Observation]) -> Array:
    """Return the largest mean square at each position. A tensor without positions speaks for all of them."""
    worst = np.zeros(len(positions))
    for each in window:
        rows = row_squares(errors[each])
        here = rows.mean() if each.axis is None else ((positions[:, None] == each.positions) * rows).max(1)
        worst = np.maximum(worst, here)
    return worst
