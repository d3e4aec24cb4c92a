"""Two mistakes, really planted in a small seeded model and named by `check`. A tolerance passes the second."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cacheoracle.align.load import load
from cacheoracle.align.options import ReadOptions
from cacheoracle.causes import kinds
from cacheoracle.diagnose.inputs import EngineOutput
from cacheoracle.diagnose.result import CheckResult
from cacheoracle.diagnose.run import CheckOptions, check
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.mlx.seeded import save_seeded_model
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill
from cacheoracle.tensors.bits import round_to
from cacheoracle.tensors.dtypes import BFLOAT16
from cacheoracle.tensors.dump import Dump, Tensor

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
TOKENS = tuple((37 * number + 11) % 128 for number in range(32))
FACTOR = 1.02
_NOISE = Criteria(accept_noise=True)


@dataclass(frozen=True)
class PlantedMistake:
    story: str
    native: str  # the folder of the engine's dump
    expected: str  # the id of the cause
    result: CheckResult
    diff: Result | None = None  # with a tolerance for noise, which is expected to pass

    @property
    def as_expected(self) -> bool:
        named = [cause.id for cause in self.result.causes] == [self.expected] and not self.result.passed
        return named and (self.diff is None or self.diff.passed)


def plant_mistakes(folder: Path, device: str | None = None) -> list[PlantedMistake]:
    """Write the model and the dumps in `folder`, and check each dump."""
    save_seeded_model(CONFIG, folder / "model")
    settings = Settings(model=str(folder / "model"), tokens=TOKENS, device=device)
    write_dump(prefill(settings), folder / "oracle")

    def opened(name: str) -> Dump:
        return replace(load(folder / name), label=f"{name}/", notes=[])

    def checked(name: str, plant: Callable[[Any], None]) -> CheckResult:
        engine = Reference(replace(settings, dtype="float32"))
        plant(engine.model.layers)
        write_dump(_in_bfloat16(prefill(engine)), folder / name)
        return check(EngineOutput(opened(name)), settings, CheckOptions(_NOISE, ReadOptions()))

    swapped, scaled = checked("swapped", _swap_gate_and_up), checked("scaled", _scale_first_mlp)
    return [
        PlantedMistake(
            "A port loads the MLP's gate and up weights under each other's names. It dumps its KV cache and logits.",
            "swapped",
            kinds.WEIGHT_SWAP,
            swapped,
        ),
        PlantedMistake(
            f"Another port multiplies the output of layer 0's MLP by {FACTOR}. The error hides in the rounding "
            "noise of bfloat16, so a tolerance passes it.",
            "scaled",
            kinds.SCALE_FACTOR,
            scaled,
            judge(opened("scaled"), opened("oracle"), _NOISE),
        ),
    ]


def _swap_gate_and_up(layers: Any) -> None:
    for layer in layers:
        layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


def _scale_first_mlp(layers: Any) -> None:
    layers[0].mlp.down_proj.weight *= FACTOR


def _in_bfloat16(dump: Dump) -> Dump:
    """A port has its own kernels. This one computes in float32, and rounds only what it dumps."""
    tensors = [
        Tensor.of(each.name, round_to(each.values(), BFLOAT16), BFLOAT16, stage=each.stage, positions=each.positions)
        for each in dump.tensors
        if each.name != "hidden"
    ]
    return Dump(dump.label, tensors, state=dump.state, tokens=dump.tokens)
