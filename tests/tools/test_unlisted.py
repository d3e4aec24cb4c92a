"""The random faults that test `check` are varied, reach the dump, and are graded by what they truly change."""

from dataclasses import replace

import numpy as np
import pytest
from port.trials import relative_error
from port.unlisted import CAUGHT, FAINT, FALSE_PASS, FALSE_PROOF, Damage, draw_unlisted
from safetensors.numpy import load_file


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [draw_unlisted(folder, seed) for seed in range(20)]


def test_the_seeds_of_the_property_test_cover_each_kind_of_place_and_size(faults):
    assert {bool(fault.site) for fault in faults} == {bool(fault.name) for fault in faults} == {True, False}
    assert {fault.damage.axis for fault in faults} == {"rows", "heads", "channels"}
    assert {fault.style.dtype for fault in faults} == {"bfloat16", "float16", "float32"}
    assert len({fault.stage for fault in faults}) >= 3
    assert "narrowed" in {fault.damage.kind for fault in faults}
    sizes = [max(fault.effects.values()) for fault in faults]
    assert min(sizes) < 0.003 < 0.1 < max(sizes)


def test_the_written_dump_holds_the_stated_effect(faults, tmp_path):
    for number, fault in enumerate(faults):
        native = fault.write(tmp_path / str(number))
        (stage, name), effect = max(fault.effects.items(), key=lambda item: item[1])
        written = load_file(native / f"{stage if fault.form == 'stages' else 'dump'}.safetensors")
        right = fault.run([], fault.style.dtype)[stage][name]
        noise = relative_error(right, fault.run([], "float64")[stage][name]) if fault.site else 0
        found = relative_error(written[fault.name or name][0].astype(np.float32), right)
        assert found == pytest.approx(effect, rel=0.1, abs=2 * noise), fault.describe()


def test_a_result_is_graded_by_its_bound_and_its_proofs(faults):
    damage = Damage("scaled", 0.5, "channels", "", 0)
    fault = replace(faults[0], form="logits", stage="cold-prefill", damage=damage, site=None, tensor="logits")
    (effect,) = fault.effects.values()

    def outcome(verdict, cause="rounding-noise", proof="pattern", bound=None, noise=0):
        document = {"verdict": verdict, "causes": [{"id": cause, "proof": proof, "params": {}}]}
        return fault.grade(document | {"coverage": {"bound": bound}, "errors": [{"tensor": "logits", "noise": noise}]})[
            0
        ]

    assert [outcome("within-tolerance", bound=effect * share) for share in (0.9, 1.1)] == [FALSE_PASS, FAINT]
    assert [outcome("within-tolerance", noise=effect * share) for share in (0.3, 0.5)] == [FALSE_PASS, FAINT]
    assert [outcome("different", "scale-factor", proof) for proof in ("fit", "pattern")] == [FALSE_PROOF, CAUGHT]
