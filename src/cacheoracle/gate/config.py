"""The `[[gate]]` tables of cacheoracle.toml."""

from dataclasses import dataclass
from typing import ClassVar

from cacheoracle.align.options import ReadOptions, parse_options
from cacheoracle.errors import CacheOracleError
from cacheoracle.gate.allowances import Accepted, DeclaredTolerance
from cacheoracle.gate.tables import Table
from cacheoracle.judge.criteria import make_criteria
from cacheoracle.judge.result import Criteria
from cacheoracle.pin.file import Pin
from cacheoracle.pin.overlay import overlay
from cacheoracle.pin.settings import Settings
from cacheoracle.tensors.names import STAGES

DEFAULT_SECONDS = 600
MOST_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Gate:
    kind: ClassVar[str]
    name: str
    timeout: float


@dataclass(frozen=True)
class CommandGate(Gate):
    kind = "command"
    command: str


@dataclass(frozen=True)
class ReferenceGate(Gate):
    settings: Settings  # the pin's, with the gate's `reference` table laid over them
    tolerance: DeclaredTolerance | None


@dataclass(frozen=True)
class InvarianceGate(ReferenceGate):
    kind = "invariance"
    experiments: tuple[str, ...]  # empty: all that apply


@dataclass(frozen=True)
class ParityGate(ReferenceGate):
    kind = "parity"
    engine: str
    criteria: Criteria
    plan: str | None
    pinned: bool  # the pin or the gate says what the reference is
    oracle: str | None  # a committed manifest or dump
    stages: tuple[str, ...]  # empty: those of a committed oracle, or else the first
    tensors: tuple[str, ...]  # globs
    state: tuple[str, ...]  # globs of the offsets, cursors and flags that the engine must record
    reading: ReadOptions
    accepted: tuple[Accepted, ...]


def parse_gates(pin: Pin) -> list[Gate]:
    tables, path = pin.tables.get("gate"), pin.path
    reading = parse_options(pin.tables.get("native", {}), f"{path}: [native]")
    if not tables:
        raise CacheOracleError(
            f"{path} lists no gates, and a run of none would prove nothing. "
            "Add a [[gate]] table with a name and one of: command, engine, invariance."
        )
    if not isinstance(tables, list):
        raise CacheOracleError(f"{path}: gate is not a list of tables. Write each under [[gate]], in double brackets.")
    gates: dict[str, Gate] = {}
    for number, entries in enumerate(tables, 1):
        name = Table(entries, f"{path}: gate {number}").text("name", "a name")
        table = Table(entries, f"{path}: the gate {name!r}")
        if name in gates:
            raise table.error("is listed twice. Give each gate its own name.")
        gates[name] = _gate(name, table, pin, reading)
    return list(gates.values())


def _gate(name: str, table: Table, pin: Pin, reading: ReadOptions) -> Gate:
    kinds = [key for key in _KEYS if key in table]
    if len(kinds) != 1:
        table.allow(["name", "timeout", *_KEYS, *_KEYS["engine"]])
        raise table.error(f"has {' and '.join(kinds) or 'nothing to run'}. Give exactly one of: {', '.join(_KEYS)}.")
    table.allow(["name", "timeout", kinds[0], *_KEYS[kinds[0]]])
    timeout = table.number("timeout", "a number of seconds")
    if timeout is not None and not 0 < timeout <= MOST_SECONDS:
        raise table.wrong("timeout", f"a number of seconds above 0, and at most {MOST_SECONDS}")
    common = name, timeout or DEFAULT_SECONDS
    if "command" in table:
        return CommandGate(*common, _command(table, "command"))

    tolerance = None
    if "tolerance" in table:
        if not isinstance(table.entries["tolerance"], dict):
            raise table.wrong("tolerance", 'a table with its reason, as in { noise = true, reason = "other kernels" }')
        tolerance = DeclaredTolerance.parse(Table(table.entries["tolerance"], f"{table.where}: tolerance"))
    settings = overlay(pin.settings, table.table("reference"), f"{table.where}: reference", pin.path.parent)
    shared = *common, settings, tolerance
    if "invariance" in table:
        if tolerance and tolerance.envelope:
            raise table.error("has an envelope, which only a parity gate takes. Give atol, rtol or noise.")
        return InvarianceGate(*shared, _experiments(table))

    oracle = table.optional_text("oracle", "the path of a manifest or a dump")
    stages = table.texts("stages", STAGES[0])
    if oracle is None and not set(stages) <= set(STAGES):
        raise table.wrong("stages", f"some of: {', '.join(STAGES)}")
    return ParityGate(
        *shared,
        engine=_command(table, "engine"),
        criteria=_criteria(table, tolerance),
        plan=table.optional_text("plan", "the path of a plan.json"),
        pinned=bool({"reference", "pinned"} & pin.tables.keys()) or "reference" in table or "plan" in table,
        oracle=oracle,
        stages=stages,
        tensors=table.texts("tensors", "layers.*") or ("*",),
        state=table.texts("state", "layers.*.offset"),
        reading=parse_options(table.table("native"), f"{table.where}: native", reading),
        accepted=_accepted(table, tolerance),
    )


def _command(table: Table, key: str) -> str:
    command = table.text(key, "a shell command")
    if all(line.strip()[:1] in ("", "#") for line in command.splitlines()):
        raise table.error(f"has only comments as its {key}, so it would check nothing. Give a command.")
    return command


def _criteria(table: Table, tolerance: DeclaredTolerance | None) -> Criteria:
    policies = table.texts("native_policy", "recurrent=deep")
    try:
        return make_criteria(**tolerance.arguments if tolerance else {}, native_policy=policies)
    except CacheOracleError as error:
        raise CacheOracleError(f"{table.where}: {error}") from None


def _experiments(table: Table) -> tuple[str, ...]:
    from cacheoracle.experiments.invariance import EXPERIMENTS

    names = table.texts("invariance", "pack")
    if names == ("all",):
        return ()
    if not set(names) <= set(EXPERIMENTS):
        raise table.wrong("invariance", f'"all", or a list of some of: {", ".join(EXPERIMENTS)}')
    return names


def _accepted(table: Table, tolerance: DeclaredTolerance | None) -> tuple[Accepted, ...]:
    tables = table.entries.get("accept", [])
    if not isinstance(tables, list):
        raise table.wrong("accept", "a table for each element, under [[gate.accept]]")
    entries = [Accepted.parse(Table(each, f"{table.where}: accept {at}")) for at, each in enumerate(tables, 1)]
    if entries and tolerance and not tolerance.numeric:
        raise table.error("has accept entries beside a tolerance that judges whole tensors. Keep one of the two.")
    if len({str(entry) for entry in entries}) < len(entries):
        raise table.error("accepts one element twice. Remove one entry.")
    return tuple(entries)


_KEYS = {
    "command": (),
    "engine": (
        *("reference", "plan", "oracle"),
        *("stages", "tensors", "state"),
        *("native", "native_policy", "tolerance", "accept"),
    ),
    "invariance": ("reference", "tolerance"),
}
