import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

NAME, INDEX = "layers.1.keys", (0, 1, 4, 2)


def entry(native, oracle, index=INDEX, tensor=NAME):
    return (
        f'[[gate.accept]]\ntensor = "{tensor}"\nindex = {list(index)}\nnative = "{native:#x}"\noracle = "{oracle:#x}"\n'
        'reason = "a fused kernel"\napprover = "the maintainer"\n'
    )


@pytest.fixture(params=["bytes", "hashes", "positions"])
def where(request, port):
    """The keys of a gate against each kind of oracle."""
    if request.param == "hashes":
        port.parity('oracle = "tiny.json"')
        port.passes("--record")
        shutil.rmtree("model")
    return {"bytes": "", "hashes": 'oracle = "tiny.json"\n', "positions": 'native.positions = "2:9"\n'}[request.param]


def test_an_entry_accepts_its_own_element_and_no_other(port, where):
    port.parity(where + entry(*port.flip(NAME, INDEX)))
    passed = port.passes()
    assert passed["verdict"] == "within-tolerance"
    assert "accepted by the maintainer" in passed["summary"]
    assert passed["accepted"][0]["reason"] == "a fused kernel"
    port.flip(NAME, (0, 0, 6, 0))
    assert port.fails()["first"]["index"] == (None if "oracle" in where else [0, 0, 6, 0])


def test_an_entry_that_no_longer_matches_fails(port, where):
    native, oracle = port.flip(NAME, INDEX)
    for stale in (entry(native ^ 2, oracle), entry(native, oracle, (0, 1, 40, 2)), entry(native, oracle, tensor="*")):
        port.parity(where + stale)
        port.fails("no longer matches")
    port.parity(where + entry(native, oracle ^ 2))
    port.fails()
    port.parity(where + entry(native, oracle))
    port.flip(NAME, INDEX)  # the engine is mended
    port.fails("no longer matches")


def test_an_entry_is_given_at_the_wider_dtype(port):
    wide = {name: np.array(array.astype(mx.float32)) for name, array in port.arrays.items()}
    oracle = int(wide[NAME].view(np.uint32)[INDEX])
    wide[NAME].view(np.uint32)[INDEX] += 1
    port.save({name: mx.array(array) for name, array in wide.items()})
    port.parity(entry(oracle + 1, oracle))
    port.passes()


def test_an_entry_does_not_excuse_a_wrong_offset(port):
    port.parity(entry(*port.flip(NAME, INDEX)))
    Path("made/state.json").write_text('{"offset": 3}')
    port.fails("offset differs")


def test_a_declared_tolerance_is_shown_and_bounded(port):
    port.flip(NAME, INDEX)
    port.parity('tolerance = { rtol = 0.01, reason = "another matmul" }')
    passed = port.passes()
    assert passed["tolerance"] == {"rtol": 0.01, "reason": "another matmul"}
    assert "another matmul" in passed["summary"]
    assert port.cli("gate", "--json").json["verdict"] == "within-tolerance"
    port.flip(NAME, INDEX, 0x80)
    port.fails()


def test_an_envelope_from_sweep_is_enforced(project):
    rng = np.random.default_rng(0)

    def step(native, oracle, noise):
        exact = rng.standard_normal((16, 32)).astype(np.float32)
        for folder, array in ((oracle, exact), (native, exact * (1 + noise * rng.uniform(-1, 1, exact.shape)))):
            Path(folder).mkdir(parents=True, exist_ok=True)
            np.save(f"{folder}/fwd.out.npy", array.astype(np.float32))

    for number in range(4):
        step(f"a/{number}", f"b/{number}", 1e-6)
    assert project.cli("sweep", "a", "b", "--write-envelope", "envelope.json").status in (0, 1)
    project.pin(
        '[[gate]]\nname = "step"\nengine = "cp made/* {out}"\noracle = "oracle"\n'
        'tolerance = { envelope = "envelope.json", reason = "another order of sums" }'
    )
    step("made", "oracle", 1e-6)
    assert "within the envelope" in project.passes()["summary"]
    step("made", "oracle", 1e-4)
    project.fails("above the envelope")
