"""mlx-lm with one fault each, for `--runtime planted_runtimes.py:Name`."""

import os

import mlx.core as mx
import mlx.nn as nn

from cacheoracle.reference.entries import copy_entry
from cacheoracle.reference.runtimes.mlx_lm import MlxLm


class Wrapped(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner = inner
        object.__setattr__(self, "call", call)

    def __call__(self, *arguments, **options):
        return self.call(self.inner, *arguments, **options)


class InAttention(MlxLm):
    """Puts `fault` around a part of one layer's attention, or around all of it."""

    layer, part = 1, "v_proj"

    def __init__(self, folder, settings):
        super().__init__(folder, settings)
        layer = self.model.layers[self.layer]
        owner, name = (layer.self_attn, self.part) if self.part else (layer, "self_attn")
        setattr(owner, name, Wrapped(getattr(owner, name), self.fault))


class ProcessDependent(InAttention):
    def fault(self, project, x):
        values = project(x)
        if x.shape[1] > 3:
            values[:, 3, :3] = mx.array(list(os.getpid().to_bytes(3, "little")))
        return values


class Drifting(InAttention):
    calls = 0

    def fault(self, project, x):
        self.calls += 1
        return project(x) + self.calls / 8


class RowCountScale(InAttention):
    def fault(self, project, x):
        return project(x) * x.shape[0]


class SlotBias(InAttention):
    def fault(self, project, x):
        return project(x) + mx.arange(x.shape[0]).astype(x.dtype)[:, None, None]


class BatchWideMaximum(InAttention):
    """As an activation scale that is taken over the whole batch."""

    def fault(self, project, x):
        return project(x) / mx.abs(x).max()


class PaddingUnmasked(InAttention):
    layer, part = 0, None

    def fault(self, attend, x, mask, cache):
        return attend(x, "causal" if x.shape[1] > 1 else None, cache)


class BatchResidue(InAttention):
    dirty = False

    def fault(self, project, x):
        self.dirty |= x.shape[0] > 1
        return project(x) + self.dirty


class UnusedWeightWritten(MlxLm):
    def __init__(self, folder, settings):
        super().__init__(folder, settings)
        self.model.layers[1].lora_b = mx.zeros(4)

    def forward(self, ids, cache):
        self.model.layers[1].lora_b += ids.shape[0] - 1
        return super().forward(ids, cache)


class NotANumber(InAttention):
    def fault(self, project, x):
        return project(x) * mx.nan


class ChunkRestartsPositions(InAttention):
    part = "rope"

    def fault(self, rope, x, offset):
        return rope(x, offset=0 if x.shape[2] > 1 else offset)


class StepOffByOne(InAttention):
    part = "rope"

    def fault(self, rope, x, offset):
        return rope(x, offset=offset + (x.shape[2] == 1))


class TrimsTooLittle(MlxLm):
    def trim(self, cache, count):
        cache[0].trim(count)
        cache[1].trim(count - 1)
        return True


class TrimKeepsTheWrongRow(MlxLm):
    """Right when every draft is rejected, and right in its offsets."""

    def trim(self, cache, count):
        entry = cache[1]
        if count == 2:
            entry.values[..., entry.offset - 3, :] = entry.values[..., entry.offset - 1, :]
        return super().trim(cache, count)


class TrimZeroesAcceptedRow(MlxLm):
    """It does the same whatever was rejected."""

    def trim(self, cache, count):
        if count == 2:
            cache[1].values[..., cache[1].offset - 3, :] = 0
        return super().trim(cache, count)


class RecurrentStateNotRolledBack(MlxLm):
    def trim(self, cache, count):
        for entry in cache:
            if entry.is_trimmable():
                entry.trim(count)
        return True


class RestoreSharesBuffers(MlxLm):
    def restore(self, banked, fresh, clone):
        return copy_entry(banked, lambda array: array)


class SnapshotIsTheCache(MlxLm):
    def snapshot(self, entry, policy):
        return entry


class Unmasked(InAttention):
    layer, part = 0, None

    def fault(self, attend, x, mask, cache):
        return attend(x, None, cache)


class UnmaskedAtAnOffset(InAttention):
    """In the last layer, where no cache shows it."""

    part = None

    def fault(self, attend, x, mask, cache):
        return attend(x, None if cache.offset else mask, cache)


class SnapshotWritesToTheCache(MlxLm):
    def snapshot(self, entry, policy):
        if policy == "deep":
            entry.values[..., 2, :] = 0
        return super().snapshot(entry, policy)


class FusedUnlessProbed(InAttention):
    """As a fast path that is taken only while nothing stands between it and a plain Linear."""

    def fault(self, project, x):
        untouched = type(project).__call__ is _LINEAR_CALL
        return project(x) * (1 if untouched else 2)


class CrashesInSteps(MlxLm):
    def forward(self, ids, cache):
        if ids.shape[1] == 1:
            raise RuntimeError("no kernel for one row")
        return super().forward(ids, cache)


_LINEAR_CALL = nn.Linear.__call__
