import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cacheoracle.gate.config import parse_gates
from cacheoracle.pin.file import read_pin
from cacheoracle.pin.settings import Settings

CHECKOUT = Path(__file__).parents[2]


def commands(**gates):
    return "".join(
        f"[[gate]]\nname = {json.dumps(name)}\ncommand = {json.dumps(text)}\n" for name, text in gates.items()
    )


def test_every_gate_runs_in_the_pins_folder_and_one_failure_fails_the_run(project, monkeypatch):
    project.pin(commands(first="echo oh no; exit 7", second="touch ran"))
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    ran = project.cli("gate")
    assert ran.status == 1
    assert ran.out.startswith("FAILED  1 of 2 gates failed (first)")
    assert "status 7" in ran.out
    assert "\n  oh no\n" in ran.out
    assert (project.root / "ran").exists()


def test_a_retry_leaves_the_failed_attempt_and_a_correction_is_a_note(project):
    project.pin(commands(flaky="test -e mended"))
    project.fails()
    (failed,) = project.receipts()
    before = failed.read_bytes()
    Path("mended").touch()
    project.passes()
    assert project.cli("gate", "--correct", failed, "--note", "A file was missing.").status == 0
    assert failed.read_bytes() == before
    verified = project.cli("verify", "receipts", "--json").json["receipts"]
    assert [each.get("passed") for each in verified] == [False, True, None]
    assert list(verified[0]["notes"].values()) == ["A file was missing."]


def test_a_run_of_some_gates_says_which_were_left_out(project):
    project.pin(commands(a="true", b="false"))
    project.passes("a")
    assert project.receipt["not_run"] == ["b"]
    assert "1 not run" in project.receipt["summary"][0]


def test_the_receipt_names_the_commit_and_its_state(project):
    def state():
        project.passes()
        return [project.receipt[key] for key in ("commit", "dirty", "tree")]

    project.pin(commands(a="true"))
    assert state() == [None, None, None]
    project.git("init")
    project.git("add", "cacheoracle.toml")
    project.git("commit", "-m", "Start")
    commit, tree = project.git("rev-parse", "HEAD", "HEAD^{tree}").stdout.split()
    assert state() == state() == [commit, False, tree]  # earlier receipts are no change
    Path("new.c").touch()
    assert state() == [commit, True, None]


def test_nothing_kept_holds_a_secret_or_a_path_of_this_machine(port, monkeypatch):
    secrets = {"HF_TOKEN": "hf_s3cret", "INNOCENT": "0123456789abcdefghij", "MLX_API_KEY": "s3cret-key"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    port.flip("layers.0.keys", (0, 0, 0, 0))
    port.parity(commands(leak="env; pwd; exit 1"), engine="env; echo {model} {plan}; cp made/* {out}")
    port.gate("--junit", "receipts/gate.xml", "--summary", "receipts/summary.md")
    kept = "".join(path.read_text() for path in Path("receipts").rglob("*") if path.is_file())
    assert "HF_TOKEN=[HF_TOKEN]" in kept
    for private in (*secrets.values(), str(port.root)):
        assert private not in kept


def test_junit_and_the_step_summary_keep_names_as_text(project, monkeypatch):
    name = "<b>a|b</b> \x1b[31m"
    gates = commands(**{name: r"printf '```\n\001]]>\n'; false", "good": "true", "spare": "true"})
    project.pin(gates + '[[gate]]\nname = "port"\nengine = "true"\noracle = "absent"')
    summary = Path("summary.md")
    summary.write_text("An earlier step.\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    ran = project.cli("gate", name, "good", "port", "--junit", "out/gate.xml")
    assert (ran.status, "\x1b" in ran.out) == (1, False)

    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    found = {case.get("name"): case[0].tag for case in suite.iter("testcase")}
    assert found == {r"<b>a|b</b> \x1b[31m": "failure", "good": "system-out", "port": "error", "spare": "skipped"}
    assert "]]>" in suite.find("testcase/failure").text

    text = summary.read_text()
    assert text.startswith("An earlier step.\n### cacheoracle gate: FAILED")
    assert r"| \<b\>a\|b\</b\>" in text
    assert "````text\n```\n" in text


def test_a_gate_that_runs_its_own_gates_is_stopped(project):
    project.pin(commands(again="cacheoracle gate"))
    ran = project.cli("gate")
    assert ran.status == 1
    assert "without end" in ran.out


def test_bash_completes_commands_options_and_gates(project):
    project.pin(commands(parity="true", package="true", lint="true"))
    script = """
        eval "$(_CACHEORACLE_COMPLETE=bash_source cacheoracle)"
        offer() { COMPREPLY=(); COMP_WORDS=(cacheoracle "$@") COMP_CWORD=$#; _cacheoracle_completion cacheoracle; }
        offer ga; echo "${COMPREPLY[*]}"; offer gate pa; echo "${COMPREPLY[*]}"; offer gate --ju; echo "${COMPREPLY[*]}"
    """
    shown = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert shown.stdout.splitlines() == ["gate", "parity package", "--junit"], shown.stderr


def test_this_repositorys_pin_has_its_gates_and_pins_no_other_command():
    pin = read_pin(CHECKOUT / "cacheoracle.toml")
    assert [gate.kind for gate in parse_gates(pin)] == ["command"] * 4 + ["parity"]
    assert pin.settings == Settings(origin=str(pin.path))


@pytest.fixture
def hooked(port):
    """A repository whose hook is this repository's script, and whose `make env` links to this environment."""
    Path("tools").mkdir()
    shutil.copy(CHECKOUT / "tools/commit-gate", "tools")
    Path("Makefile").write_text(f"env:\n\tmkdir -p .venv\n\tln -sfn '{os.environ['PATH'].split(':')[0]}' .venv/bin\n")
    Path(".gitignore").write_text(".venv\n")
    port.parity(commands(isolated='test -z "${GIT_INDEX_FILE-}"'))
    port.passes()
    port.git("init")
    Path(".git/hooks/pre-commit").symlink_to("../../tools/commit-gate")
    port.git("add", "--all")
    return port


def test_the_hook_stops_a_real_commit(hooked):
    hooked.git("commit", "-m", "A correct engine")
    commit, tree = hooked.git("rev-parse", "HEAD", "HEAD^{tree}").stdout.split()
    assert json.loads(hooked.receipts()[-1].read_text())["tree"] == tree

    hooked.flip("layers.1.keys", (0, 1, 0, 2))
    stopped = hooked.git("commit", "--all", "-m", "A wrong bit", check=False)
    assert stopped.returncode == 1
    assert "1 element differs" in stopped.stderr
    assert hooked.git("rev-parse", "HEAD").stdout.strip() == commit
    assert json.loads(hooked.receipts()[-1].read_text())["commit"] == commit


def test_the_hook_does_not_pass_a_staged_defect_on_an_unstaged_repair(hooked):
    hooked.flip("layers.1.keys", (0, 1, 0, 2))
    hooked.git("add", "made")
    hooked.flip("layers.1.keys", (0, 1, 0, 2))
    stopped = hooked.git("commit", "-m", "A wrong bit", check=False)
    assert stopped.returncode == 1
    assert "leaves out: made/cold-prefill.safetensors" in stopped.stderr


def test_the_script_runs_from_any_folder(hooked):
    ran = subprocess.run([hooked.root / "tools/commit-gate", "--json"], cwd="/", capture_output=True, check=True)
    assert hooked.cli("verify", json.loads(ran.stdout)["receipt"]).status == 0


@pytest.mark.slow
def test_the_reference_runs_in_a_process_of_its_own(project):
    project.use_model()
    project.parity('[[gate]]\nname = "itself"\ninvariance = ["chunk", "causal"]')
    assert project.passes()["experiments"] == {"chunk": "passed", "causal": "passed"}
    project.parity(reference='[[gate]]\nname = "slow"\ninvariance = "all"\ntimeout = 0.2')
    assert project.gate()[0] == 1
    assert "time limit" in project.receipt["gates"][0]["summary"]
    project.parity("reference.tokens = [999]")
    project.fails("outside this model's vocabulary")


@pytest.mark.slow
def test_a_failed_experiment_fails_its_gate(project):
    project.use_model("deepseek_v3")
    project.pin(project.REFERENCE + '[[gate]]\nname = "itself"\ninvariance = "decode"\n')
    assert project.fails("decode differs by rounding alone")["completed"]
    project.pin(Path("cacheoracle.toml").read_text() + 'tolerance = { atol = 0.01, reason = "absorbed weights" }')
    assert "absorbed weights" in project.passes()["summary"]


@pytest.mark.parametrize(
    "command",
    [
        "cd . && false && cd ..\necho done",
        "false && true; echo done",
        "false && true  # build it\necho done",
        "false &&\n  true\necho done",
        "false \\\n  && true\necho done",
        "! true\necho done",
        "for each in 1 2; do\n  test $each = 2 && echo built\ndone",
        "if true; then false && true; echo done; fi",
        "build() { false && true; echo built; }\nbuild",
        "(false && true; echo done)",
        "false && { true; true; }\necho done",
        "false && cat <<END\ntext\nEND\necho done",
        "case a in a) false && true;; esac; echo done",
        "shopt -s extglob\nfalse && ls !(x)\necho done",
    ],
)
def test_a_failure_inside_a_list_fails_the_gate(project, command):
    project.pin(commands(build=command))
    project.fails("exited with status 1")


def test_a_failure_inside_a_list_fails_an_engine(port):
    port.parity(engine="false && true\\ncp made/* {out}")
    port.fails("The engine exited with status 1")


def test_a_failure_that_a_command_handles_is_none_and_its_text_is_kept(project):
    command = """
        if false && true; then echo no; else echo "a && b; c
        d"; fi
        false && echo no || echo handled  # it's a comment; with && in it
        while ! true; do echo no; done
        cat <<-END
        e && f;
\tEND
        items=(g
            h); echo ${items[@]} $# i\\;
        for ((n = 0; n < 1 && 1; n++)); do echo $n; done
        set +e; false && true; echo $?
    """
    project.pin(commands(fine=command))
    project.passes()
    plain = subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=True).stdout
    assert next(Path("receipts").rglob("*.output.txt")).read_text() == plain


@pytest.fixture
def staged(project):
    """A repository in which a defect is staged. The gate `check` fails on that."""
    project.git("init")
    Path("source").write_text("good")
    project.git("add", "source")
    project.git("commit", "-m", "Start")
    Path("source").write_text("bad")

    def stage(**gates):
        project.pin(commands(**gates))
        project.git("add", "source", "cacheoracle.toml")

    project.stage = stage
    return project


CHECK, REPAIR = "grep good source", "echo good > source"


@pytest.mark.parametrize(
    "gates",
    [
        {"format": REPAIR, "check": CHECK},
        {"format": f"{REPAIR}; git add source", "check": CHECK},
        {"check": f"{REPAIR}; {CHECK}; git checkout source"},
        {"check": f"mv source .git/aside; {REPAIR}; {CHECK}; mv .git/aside source"},
        {"check": "rm source"},
    ],
)
def test_a_file_that_changes_while_the_gates_run_was_not_judged(staged, gates):
    staged.stage(**gates)
    assert staged.gate("--staged", "--junit", "receipts/gate.xml")[0] == 1
    assert (staged.receipt["tree"], staged.receipt["changed"]) == (None, ["source"])
    assert "changed while the gates ran: source" in staged.receipt["summary"][0]
    assert ElementTree.parse("receipts/gate.xml").getroot().get("errors") == "1"


def test_without_staged_such_a_run_passes_but_names_no_tree(staged):
    staged.stage(format=REPAIR, check=CHECK)
    staged.passes()
    assert (staged.receipt["tree"], staged.receipt["dirty"]) == (None, True)


def test_a_file_that_is_staged_while_the_gates_run_was_not_judged(staged):
    staged.stage(late="touch new; git add new")
    assert (staged.gate("--staged")[0], staged.receipt["tree"]) == (1, None)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_change_that_git_is_told_to_overlook_is_unstaged(staged, flag):
    staged.stage(check=CHECK)
    staged.git("update-index", flag, "source")
    assert staged.gate("--staged")[0] == 1 and staged.receipt["tree"]
    Path("source").write_text("good")
    assert "leaves out: source" in staged.cli("gate", "--staged").err
    staged.passes()
    assert staged.receipt["tree"] is None


def test_a_tracked_file_among_the_receipts_counts(staged):
    Path("receipts").mkdir()
    Path("receipts/source").write_text("bad")
    staged.git("add", "receipts")
    staged.stage(check="grep good receipts/source")
    Path("receipts/source").write_text("good")
    assert "leaves out: receipts/source" in staged.cli("gate", "--staged").err


def test_a_sparse_checkout_is_gated_but_is_not_the_whole_tree(staged):
    staged.stage(a="true")
    staged.git("commit", "-m", "All")
    staged.git("update-index", "--skip-worktree", "source")
    Path("source").unlink()
    staged.passes("--staged")
    assert staged.receipt["tree"] is None
