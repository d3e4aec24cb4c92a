"""What a user gives is paired or refused, and --ignore is the way out."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, with_pickle, write_bare, write_named

import cacheoracle
from cacheoracle.align.load import read
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.positions import Positions

SAMPLES = Path(__file__).parents[1] / "formats/samples_torch"
LOGITS = np.random.default_rng(0).normal(size=(1, 5, 40)).astype(np.float32)
NUMBERS = LOGITS[0, -1].tolist()


@pytest.fixture
def diff(cli):
    write_named("oracle/cache.safetensors", cache())
    np.save("oracle/logits.npy", LOGITS[:, -1:])
    write_bare(cache())
    return lambda *flags: cli("diff", "native", "oracle", "--json", *flags)


def as_check_does(*ignore):
    options = ReadOptions(ignore=ignore)
    return judge(read(Path("native"), options), read(Path("oracle")), Criteria(shared_only=True), options)


@pytest.mark.parametrize("name", ["model.logits", "outputs.logits", "final_logits", "lastLogits", "model/logits"])
def test_logits_pair_under_their_usual_names(diff, name):
    Path("native", name).parent.mkdir(exist_ok=True)
    np.save(f"native/{name}.npy", LOGITS[:, -1:] + 1)
    assert read(Path("native")).tensor("logits")
    assert diff().json["first"]["tensor"] == as_check_does().first.pair.name == "logits"


@pytest.mark.parametrize(
    "name",
    [
        "layers.3.keys",
        "layers.1.mlp",
        "layers.0.keys.rank1",
        "hidden_states.9",
        "model.head",
        "router_logits",
        "model.logits",
        "mtp.layers.0.keys",
    ],
)
def test_a_tensor_without_a_counterpart_is_refused(diff, name):
    np.savez("native/more.npz", logits=LOGITS[:, -1:], **{name: np.full((1, 3, 5, 8), np.nan, np.float32)})
    assert_refused(diff(), f"more.npz:{name}", "--ignore")
    with pytest.raises(CacheOracleError, match="--ignore"):
        as_check_does()
    for glob in (name, f"native/more.npz:{name}"):
        assert_identical(diff("--ignore", glob), 7)
        assert as_check_does(glob).compared == 7


@pytest.mark.parametrize("kind", ["foreign", "training", "probe", "model", "trace"])
def test_only_a_run_of_the_reference_may_hold_more(kind):
    def judged(name):
        keys = Tensor.of("layers.0.keys", cache()[0, "keys"])
        native = Dump("native", [keys, Tensor.of(name, LOGITS)], kind)
        return judge(native, Dump("oracle", [keys], config={"num_hidden_layers": 1}), Criteria(shared_only=True))

    with pytest.raises(CacheOracleError, match="no counterpart"):
        judged("layers.1.keys")
    if kind in ("model", "trace"):
        assert "1 tensor more: layers.0.mlp" in judged("layers.0.mlp").notes[0]
    else:
        with pytest.raises(CacheOracleError, match="no counterpart"):
            judged("layers.0.mlp")


def test_sglangs_second_rank_is_refused(cli):
    Path("native").mkdir()
    Path("oracle").mkdir()
    for rank in (0, 1):
        shutil.copy(SAMPLES / "sglang.pt", f"native/step=0___rank={rank}___dump_index=1___name=gate___layer_id=0.pt")
    np.save("oracle/layers.0.gate.npy", np.load(SAMPLES / "kinds.npz")["permuted"][:, 0].T)
    with pytest.raises(CacheOracleError, match=r"(?s)rank1.*--ignore"):
        as_check_does()
    assert as_check_does("*rank=1*").passed
    assert as_check_does("*.rank1").passed


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("logits.csv", b"nan,1,2"),
        ("keys7.txt", b"0.5"),
        ("logits.json", json.dumps([{"token": at, "logit": x} for at, x in enumerate(NUMBERS)]).encode()),
        ("result.json", json.dumps({"scores": NUMBERS}).encode()),
        ("layers.0.mlp.tsv", "\t".join(f"{x:e}" for x in NUMBERS).encode()),
        ("scores", "\n".join(map(str, NUMBERS)).encode()),
        ("out.dump", LOGITS.tobytes()),
        ("logits.out", LOGITS.tobytes()),
        ("zeros.blob", bytes(64)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_numbers_that_cannot_be_read_is_refused(cli, diff, name, content):
    cacheoracle.save(cacheoracle.load("native"), "own")
    for folder in ("native", "own"):
        Path(folder, name).write_bytes(content)
        assert_refused(cli("diff", folder, "oracle"), name, "--ignore")
        assert_identical(cli("diff", folder, "oracle", "--json", "--ignore", name), 6)


def test_logs_sources_and_programs_are_harmless(diff):
    files = {
        "README": "How these files were made.",
        "logits.log": str(NUMBERS),
        "logits.py": "print(1)",
        "keys0.json": '{"shape": [1, 3, 5, 8], "scale": 0.5}',
        "timings.csv": "\n".join(str(abs(x)) for x in NUMBERS),
        "generated.json": str(list(range(50))),
        "run.log.1": "\x1b[1mdone\x1b[0m",
        "engine": "\x7fELF\0\0",
    }
    for name, text in files.items():
        Path("native", name).write_text(text)
    assert_identical(diff(), 6)


def test_ignore_leaves_out_a_stranger_in_our_own_dump(cli, diff):
    cacheoracle.save(cacheoracle.load("native"), "own")
    write_named("own/more.safetensors", cache())
    assert_refused(cli("diff", "own", "oracle"), "--ignore")
    assert_identical(cli("diff", "own", "oracle", "--json", "--ignore", "more.safetensors"), 6)


@pytest.mark.parametrize(("name", "text"), [("run/tokens.json", "[1]"), ("layer0/state.json", '{"offset": 1}')])
def test_tokens_and_state_in_a_subfolder_are_refused(diff, name, text):
    Path("native", name).parent.mkdir()
    Path("native", name).write_text(text)
    assert_refused(diff(), name, "--ignore")
    assert_identical(diff("--ignore", name), 6)


def test_input_ids_must_agree_with_the_tokens(diff):
    Path("native/tokens.json").write_text("[1, 2, 3, 4, 5]")
    np.save("native/input_ids.npy", [[1, 2, 3, 4, 6]])
    assert_refused(diff(), "input_ids", "--ignore")
    assert_identical(diff("--ignore", "input_ids"), 6)


def saved_object(attribute, with_entries):
    """An object with the first tensor of sglang.pt as an attribute."""
    with zipfile.ZipFile(SAMPLES / "sglang.pt") as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    tensor = data[data.index(b"ctorch._utils") : data.index(b"X\4\0\0\0meta")]
    entries = b"X\1\0\0\0nK\1s" if with_entries else b""
    key = b"X" + len(attribute).to_bytes(4, "little") + attribute.encode()
    return b"\x80\x02cengine\nOutput\n)R" + entries + b"}" + key + tensor + b"sb."


@pytest.mark.parametrize("with_entries", [False, True])
def test_every_attribute_of_a_saved_object_is_read(diff, with_entries):
    with_pickle(SAMPLES / "sglang.pt", saved_object("_logits", with_entries), Path("native/out.pt"))
    assert read(Path("native")).tensor("logits").shape == (5, 6)
    with_pickle(SAMPLES / "sglang.pt", saved_object("_scratch", with_entries), Path("native/out.pt"))
    assert_refused(diff(), "out.pt:_scratch", "--ignore")
    assert_identical(diff("--ignore", "_scratch"), 6)


def test_a_saved_list_of_numbers_is_refused(diff):
    with_pickle(SAMPLES / "sglang.pt", pickle.dumps({"logits": NUMBERS}, 2), Path("native/out.pt"))
    assert_refused(diff(), "out.pt:logits", "--ignore")
    assert_identical(diff("--ignore", "logits"), 6)


def test_a_plan_is_read_and_gives_the_tokens(diff):
    Path("native/plan.json").write_text('{"tokens": [1, 2, 3], "drafts": [4, 5], "accepted": 1}')
    dump = read(Path("native"))
    assert dump.tokens == [1, 2, 3]
    assert (dump.plan["format"], dump.plan["prefill_steps"], dump.plan["drafts"]) == ("cacheoracle-plan", [3], [4, 5])
    Path("native/tokens.json").write_text("[1, 2, 3]")
    assert_identical(diff(), 6)
    for other in ("[1, 2, 4]", "[1, 2]", "[1, 2, 3, 4]"):
        Path("native/tokens.json").write_text(other)
        assert_refused(diff(), "plan.json", "tokens.json", "--ignore")
    Path("native/plan.json").write_text('{"tokens": [1, 2, 3], "drafts": [4, 5]}')
    assert_refused(diff(), "plan.json", "accepted", "--ignore")
    assert_identical(diff("--ignore", "plan.json"), 6)


@pytest.mark.parametrize("shape", [(40,), (1, 40), (1, 1, 40)])
@pytest.mark.parametrize(("stage", "first"), [("cold-prefill", 0), ("verify", 5)])
def test_a_last_row_pairs_with_the_oracles_last(shape, stage, first):
    logits = Tensor.of("logits", LOGITS, stage=stage, positions=Positions.starting_at(first))
    oracle = Dump("oracle", [logits], tokens=[1, 2, 3, 4, 5])
    for row, verdict in ((-1, "identical"), (0, "different")):
        result = judge(Dump("native", [Tensor.of("logits", LOGITS[0, row].reshape(shape), stage=stage)]), oracle)
        assert result.verdict == verdict
        assert result.outcomes[0].comparison.pair.oracle.positions.of(0) == first + 4


@pytest.mark.parametrize("headerless", [False, True])
def test_whole_keys_against_a_latent_are_told_what_to_ignore(cli, headerless):
    write_named("oracle/cache.safetensors", cache(shape=(1, 1, 5, 14)))
    Path("oracle/config.json").write_text('{"kv_lora_rank": 14}')
    write_bare(cache()) if headerless else write_named("native/cache.safetensors", cache(), "{role}{layer}")
    for side in ("native", "oracle"):
        np.save(f"{side}/logits.npy", LOGITS)
    assert_refused(cli("diff", "native", "oracle"), "--ignore '*.keys*' --ignore '*.values*'")
    assert_identical(cli("diff", "native", "oracle", "--json", "--ignore", "*.keys*", "--ignore", "*.values*"), 1)
    assert as_check_does("*.keys*", "*.values*").passed
