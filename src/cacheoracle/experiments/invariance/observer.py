"""Does snapshotting or probing change what is computed?"""

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.bench import Bench
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.results import Check
from cacheoracle.pin.policies import POLICIES, Policies
from cacheoracle.tensors.dump import Dump


def run(bench: Bench, checker: Checker) -> None:
    unobserved = bench.plain_run()
    for policy in POLICIES:
        sides = f"a {policy} snapshot after every forward", "unobserved"
        checker.compare(f"{policy} snapshots change nothing", _snapshotted(bench, Policies(policy)), unobserved, sides)
    if hasattr(bench.reference.model, "named_modules"):
        checker.compare("probes change nothing", _probed(bench, checker), unobserved, ("probed", "unobserved"))
    else:
        checker.add(Check("probes change nothing", None, "The runtime has no `model` whose modules could be probed."))


def _snapshotted(bench: Bench, policies: Policies) -> Dump:
    trial, held = bench.prefilled(), []
    for token in bench.decoded:
        # Held to the end, as a server's would be: a live snapshot keeps MLX from reusing the buffer.
        taken = bench.reference.capture(trial.cache, None, None, policies)
        held.append((taken, bench.reference.bank(trial.cache, policies)))
        if not taken.has_lazy_snapshot:
            _ = taken.tensors
        trial.forward([token])
    for taken, _bank in held:
        _ = taken.tensors
    return trial.capture().dump()


def _probed(bench: Bench, checker: Checker) -> Dump:

    trial = bench.trial()
    with bench.reference.backend.probing(bench.reference.runtime.named_layers, trial.cache) as probes:
        trial.prefill(bench.prompt).decode(bench.decoded)
    if not probes.count:
        raise CacheOracleError("No probe fired. Check that the runtime's forward calls the modules of its `model`.")
    checker.facts["probes"] = probes.count
    return trial.capture().dump()
