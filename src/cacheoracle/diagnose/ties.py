"""Find out how the engine decided the near ties of a top-k, by flipping them in the reference."""

from collections.abc import Callable, Sequence

import numpy as np

from cacheoracle.diagnose.estimate import Errors, row_squares
from cacheoracle.diagnose.observations import Observation, layer_ends
from cacheoracle.diagnose.routing import Choice, Flip, Routing
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.dtypes import Array

Replay = Callable[[Routing, Sequence[Observation], Moment], Errors]  # the errors of these tensors, in a run to a stop
_TRIES_A_TIE, _UNSEEN_TRIES = 8, 24
_OFF = 2.0  # the mean square, in units of the noise, from which a row's ties are flipped
_CLOSER = 0.7  # a flip is kept if it leaves less than this share of its row's squared error


def flip_ties(routing: Routing, choice: Choice, moment: Moment, errors: Errors, replay: Replay) -> bool:
    """Flip the near ties of one top-k in the rows that are off, and keep each flip that brings its token closer.

    A token is judged by the first tensors that show it. Return whether any flip was kept.
    """
    later = [each for each in errors if each.moment > moment and each.moment[1:] > moment[1:]]
    if not later:
        return False
    stop = next((each for each in later if each.axis is not None), later[0]).moment
    if stop[:2] == moment[:2]:  # a tensor of the same layer may not depend on the choice
        stop = next(iter(layer_ends(errors, stop)), stop)
    positions = _positions(routing, choice)
    before, unseen = routing.flips, np.ones(len(positions), bool)
    window = [each for each in later if each.moment <= stop]
    for end in [stop, *layer_ends(later, stop)]:  # a sliding window holds only the last tokens
        if end > stop:
            window = [each for each in later if each.moment[:2] == end[:2] and each.axis is not None]
        if window:
            worst = _worst_at(positions, errors, window) * unseen
            _flip_rows(routing, choice, positions, worst, window, replay)
            unseen &= ~np.isin(positions, np.concatenate([each.positions for each in window]))
        if not unseen.any():
            break
    return routing.flips != before


def flip_unseen_tie(
    routing: Routing, choices: Sequence[Choice], bad: Observation, errors: Errors, replay: Replay
) -> bool:
    """Flip one near tie of a token that the bad tensor does not show, and that it may have attended to.

    The closest ties of the nearest tokens are tried first. Return whether one brought the tensor closer.
    """
    squares, distances = row_squares(errors[bad]), {}
    first = bad.positions[np.argmax(squares >= min(_OFF, squares.max()))]
    for choice in choices:
        positions = _positions(routing, choice)
        rows = np.flatnonzero((positions < first) & ~np.isin(positions, bad.positions))
        for flip in routing.next_ties(choice, rows.tolist(), set(routing.flips)):
            distances[flip] = (first - positions[flip[1]]) * routing.gap(flip)
    held = [  # a flip must not tip the ties of the tokens that judge it
        (choice, row, above, below)
        for choice in (routing.baseline if distances else ())
        for row in np.flatnonzero(np.isin(_positions(routing, choice), bad.positions)).tolist()
        for _, _, below, above in routing.near_ties(choice, row)
    ]
    for flip in sorted(distances, key=distances.__getitem__)[:_UNSEEN_TRIES]:
        other = Routing(routing.sites, (*routing.flips, *held, flip), routing.margins)
        if row_squares(replay(other, [bad], bad.moment)[bad]).sum() < _CLOSER * squares.sum():
            routing.flips = other.flips
            return True
    return False


def _positions(routing: Routing, choice: Choice) -> Array:
    step, rows = choice[0], len(routing.baseline[choice][1])
    return np.asarray(step.start + np.arange(rows) * step.length // rows)


def _flip_rows(
    routing: Routing, choice: Choice, positions: Array, worst: Array, window: Sequence[Observation], replay: Replay
) -> None:
    """`worst` is each row's mean square in these tensors."""
    stop, tried = max(each.moment for each in window), set[Flip]()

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


def _worst_at(positions: Array, errors: Errors, window: Sequence[Observation]) -> Array:
    """Return the largest mean square at each position. A tensor without positions speaks for all of them."""
    worst = np.zeros(len(positions))
    for each in window:
        rows = row_squares(errors[each])
        here = rows.mean() if each.axis is None else ((positions[:, None] == each.positions) * rows).max(1)
        worst = np.maximum(worst, here)
    return worst
