"""Cuts a pair to its last rows, where one side rightly keeps more of the earlier ones than the other."""

from dataclasses import dataclass, field, replace

from cacheoracle.align.layer_groups import window_of
from cacheoracle.align.spelling import OUTPUTS
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import STAGES
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.views import Rows


@dataclass
class LastRows:
    native: Dump
    oracle: Dump
    any_window: bool  # cut every sliding layer, and not only those of formats that keep their own number of rows
    notes: list[str]
    cursors: set[tuple[str | None, str]] = field(default_factory=set)  # of the rings that were cut

    def cut(self, native: Tensor, oracle: Tensor) -> tuple[Tensor, Tensor]:
        axis = oracle.position_axis
        if axis is None or len(native.shape) != len(oracle.shape) or native.shape[axis] == oracle.shape[axis]:
            return native, oracle
        if max(native, oracle, key=lambda side: side.shape[axis]).source is None:  # a hash covers all rows
            return native, oracle
        fewer, more = sorted((native.shape[axis], oracle.shape[axis]))
        stage = oracle.stage or native.stage
        if oracle.name in OUTPUTS and fewer == 1 and (stage == "verify" or more in self._lengths(stage)):
            end = max(side.positions.of(side.shape[axis]) for side in (native, oracle)) if stage == "verify" else more
            self.notes.append(f"One side has {oracle.name} for the last position alone, so only that was compared.")
        elif oracle.role and fewer >= self._rows_needed(native, oracle):
            ends = {_end(native, axis, self.native, stage), _end(oracle, axis, self.oracle, stage)} - {0}
            if len(ends) > 1 or native.positions.keep or oracle.positions.keep:
                return native, oracle
            end = max(ends, default=more)
            self.cursors.add((native.stage, f"{native.key.entry}.cursor"))
            self.notes.append(f"In sliding-window layers, the last {fewer} rows, which both sides hold, were compared.")
        else:
            return native, oracle
        return _last(native, axis, fewer, end), _last(oracle, axis, fewer, end)

    def native_without_cursors(self) -> Dump:
        """A ring's cursor follows from how many rows it keeps, so it is not compared where those differ."""
        cursors = self.cursors | {(None, name) for _, name in self.cursors}
        state = {
            stage: {name: value for name, value in entries.items() if (stage, name) not in cursors}
            for stage, entries in self.native.state.items()
        }
        return replace(self.native, state=state) if self.cursors else self.native

    def _lengths(self, stage: str | None) -> set[int]:
        """Return the length of the sequence, as each side's tokens or cache give it."""
        if stage in (None, STAGES[0]) and (tokens := self.native.tokens or self.oracle.tokens):
            return {len(tokens)}
        caches = (tensor for tensor in self.oracle.tensors if tensor.role and tensor.stage in (None, stage))
        return {each.positions.of(each.shape[axis]) for each in caches if (axis := each.position_axis) is not None}

    def _rows_needed(self, native: Tensor, oracle: Tensor) -> float:
        """Rows from before a sliding window are no part of the state. Any other layer needs all of its rows."""
        live = any(dump.provenance.get("cache") == "transformers" for dump in (self.native, self.oracle))
        if not (self.any_window or live or native.hints.own_window or oracle.hints.own_window):
            return float("inf")
        layer, sides, dumps = oracle.layer or 0, (native, oracle), (self.native, self.oracle)
        types = "".join(dump.model_config.layer_type(layer) or "" for dump in dumps)
        slides = "sliding" in types or any(
            side.hints.layer_group or (side.positions.dropped and not types) for side in sides
        )
        windows = [*(side.hints.window for side in sides), *(window_of(dump, layer, slides) for dump in dumps)]
        spared = self.any_window or live or any(side.hints.short_window for side in sides)
        return max(filter(None, windows), default=float("inf")) - (1 if spared else 0)


def _end(tensor: Tensor, axis: int, dump: Dump, stage: str | None) -> int:
    """Return the position after the tensor's last row, or 0 if its dump does not say."""
    if tensor.positions.dropped or (tensor.hints.own_window and tensor.hints.engine):
        return tensor.positions.of(tensor.shape[axis])
    state = dump.state.get(None, {}) | dump.state.get(tensor.stage, {})
    if type(offset := state.get(f"{tensor.key.entry}.offset", state.get("offset"))) is int:
        return offset
    return len(dump.tokens or ()) if stage in (None, STAGES[0]) else 0


def _last(tensor: Tensor, axis: int, count: int, end: int) -> Tensor:
    rows = tensor.shape[axis]
    if rows == count:
        return tensor
    tensor = tensor.checked()
    return tensor.viewed(Rows(tensor.data, axis, [(rows - count, rows)]), positions=Positions.starting_at(end - count))
