"""A layer map gives the oracle's number for each of the native's layers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from cacheoracle.formats.limits import MOST_LAYERS

_FORMS = "Write NATIVE=ORACLE pairs (0=3,1=7 or 0-3=4-7), the oracle's layers in order (3,7,11), or a shift (-1)."


@dataclass(frozen=True)
class LayerMap:
    listed: Mapping[int, int]
    shift: int = 0  # of the layers that are not listed

    def __call__(self, layer: int) -> int:
        return self.listed.get(layer, layer + self.shift)


def parse_layer_map(value: object) -> LayerMap:
    if isinstance(value, Mapping):
        entries = [f"{native}={oracle}" for native, oracle in value.items()]
    elif isinstance(value, list | tuple):
        entries = [str(item) for item in value]
    elif isinstance(value, int) and value >= 0:  # TOML drops the sign of +1, so a shift and a list look alike
        raise ValueError(f'Write "+{value}" in quotes for a shift, or [{value}] for a list of one layer.')
    elif re.fullmatch(r"\s*[+-][0-9]{1,6}\s*", str(value)):
        return LayerMap({}, int(str(value)))
    else:
        entries = str(value).split(",")
    sides = [[_layers(side) for side in entry.split("=")] for entry in entries]
    if sides and all(len(entry) == 1 for entry in sides):
        pairs = list(enumerate(layer for entry in sides for layer in entry[0]))
    elif sides and all(len(entry) == 2 and len(entry[0]) == len(entry[1]) for entry in sides):
        pairs = [pair for natives, oracles in sides for pair in zip(natives, oracles, strict=True)]
    else:
        raise ValueError(_FORMS)
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise ValueError("It names a layer twice on one side. Give each layer one counterpart.")
    return LayerMap(dict(pairs))


def _layers(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:-\s*([0-9]{1,6})\s*)?", text)
    layers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not 0 < len(layers) <= MOST_LAYERS:
        raise ValueError(_FORMS)
    return layers
