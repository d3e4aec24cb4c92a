"""A dump of each version, as it was written, opens whole."""

from pathlib import Path

from blake3 import blake3

from cacheoracle import diff, load

SAMPLES = Path(__file__).with_name("samples_dump")


def test_version_1(cli):
    assert cli("verify", SAMPLES / "v1").status == 0
    dump = load(SAMPLES / "v1")
    assert (dump.kind, dump.stages, dump.tokens) == ("model", ["cold-prefill", "cold"], [5, 7])
    assert (dump.config, dump.provenance, dump.plan["tokens"]) == ({"rope_theta": 10000.0}, {"device": "cpu"}, [5, 7])
    assert dump.state["cold"] == {"layers.0.offset": 2, "layers.1.offset": 2}
    cloned = dump.tensor("layers.0.keys", "cold-prefill")
    assert cloned.bits().ravel().tolist() == [0x3F80, 0x0000, 0x4000, 0x4040]
    assert cloned.before_snapshot().bits().ravel().tolist() == [0x3F80, 0x8000, 0x4000, 0x4040]
    hashed = dump.tensor("layers.1.keys", "cold")
    assert (hashed.source, hashed.raw) == (None, blake3(bytes.fromhex("803f 0080 0040 8040")).hexdigest())
    assert diff(dump, SAMPLES / "v1/manifest.json", complete=True).verdict == "identical"
