"""The founding case, really run: one zero's sign, two oracles, and then a true defect."""

from dataclasses import dataclass, replace
from pathlib import Path

from cacheoracle.align.load import load
from cacheoracle.formats.dump.export import export_tensors
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.judge.result import Result
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.policies import Policies
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.mlx.seeded import ZERO_GAIN_LAYER
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill

WRONG_ROPE_BASE = 10_000.0


@dataclass(frozen=True)
class DemoStep:
    story: str
    commands: list[str]  # what a user would type to do the same
    expected: str
    result: Result

    @property
    def as_expected(self) -> bool:
        return self.result.verdict == self.expected


def run_demo(folder: Path, device: str | None = None) -> list[DemoStep]:
    """Run the demo, and write its dumps in `folder`, which must be empty."""
    settings = Settings(device=device)
    for policy in ("deep", "lazy"):
        write_dump(prefill(replace(settings, policy=Policies(policy))), folder / policy)
    engine = Reference(settings)
    _export(engine, {ZERO_GAIN_LAYER}, folder / "native")
    attention = {number: layer.self_attn for number, layer in enumerate(engine.model.layers) if not layer.is_linear}
    for module in attention.values():
        module.rope.base = WRONG_ROPE_BASE
    _export(engine, set(attention), folder / "broken")

    def step(story: str, native: str, oracle: str, expected: str, dumps: bool = True) -> DemoStep:
        a, b = (replace(load(folder / name), label=f"{name}/", notes=[]) for name in (native, oracle))
        commands = [f"cacheoracle prefill --policy {oracle} --dump {oracle}/"] if dumps else []
        return DemoStep(story, [*commands, f"cacheoracle diff {native}/ {oracle}/"], expected, judge(a, b))

    return [
        step(
            f"A correct engine writes layer {ZERO_GAIN_LAYER}'s cache as float32 files. A zero gain in that "
            "layer's key norm makes one key -0.0. The oracle clones its cache with value + zeros, and they disagree.",
            "native",
            "deep",
            "measurement",
        ),
        step("The same engine, against an oracle that keeps a view instead.", "native", "lazy", "identical"),
        step(
            f"Now the engine has a real defect: it ignores the model's RoPE base and uses {WRONG_ROPE_BASE:,.0f}.",
            "broken",
            "lazy",
            "different",
            dumps=False,
        ),
    ]


def _export(engine: Reference, layers: set[int], folder: Path) -> None:
    tensors = [tensor for tensor in prefill(engine).tensors if tensor.layer in layers]
    export_tensors(tensors, folder.parent, "f32")
    (folder.parent / "f32").rename(folder)
