"""What each kind of gate does."""

from cacheoracle.gate.attempt import SHELL, Attempt
from cacheoracle.gate.config import CommandGate, InvarianceGate, ParityGate
from cacheoracle.gate.drift import pinned_facts
from cacheoracle.gate.oracles import Oracles
from cacheoracle.gate.parity import check_parity
from cacheoracle.gate.worker import delegate


def check(attempt: Attempt, oracles: Oracles) -> None:
    match attempt.gate:
        case CommandGate() as gate:
            _check_command(gate, attempt)
        case InvarianceGate() as gate:
            _check_invariance(gate, attempt)
        case ParityGate() as gate:
            check_parity(gate, attempt, oracles)


def _check_command(gate: CommandGate, attempt: Attempt) -> None:
    attempt.facts["command"] = gate.command
    failure = attempt.execute([*SHELL, gate.command], "output", gate.timeout)
    first, _, further = gate.command.partition("\n")
    attempt.conclude(failure is None, f"`{first}{' ...' if further else ''}` {failure or 'exited with status 0'}")


def _check_invariance(gate: InvarianceGate, attempt: Attempt) -> None:
    attempt.facts["tolerance"] = gate.tolerance and gate.tolerance.document()
    pinned_facts(gate.settings)
    tolerance = gate.tolerance.arguments if gate.tolerance else {}
    found = delegate(attempt, "invariance", gate.settings, gate.timeout, names=gate.experiments, tolerance=tolerance)
    attempt.keep_json("invariance", found["document"])
    attempt.facts |= {key: found[key] for key in ("verdict", "experiments", "provenance")}
    tolerated = gate.tolerance and found["verdict"] == "within-tolerance" and gate.tolerance.reason
    attempt.conclude(found["passed"], found["summary"] + (f"; within the tolerance: {tolerated}" if tolerated else ""))
    attempt.completed = found["completed"]
    attempt.report = "" if attempt.passed else found["text"]
