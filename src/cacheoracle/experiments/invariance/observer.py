"""Does snapshotting or probing change what is computed?"""

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.results import Check
from cacheoracle.experiments.invariance.setup import Setup
from cacheoracle.pin.policies import POLICIES, Policies
from cacheoracle.tensors.dump import Dump


def run(setup: Setup, checker: Checker) -> None:
    unobserved = setup.plain_run()
    for policy in POLICIES:
        sides = f"a {policy} snapshot after every forward", "unobserved"
        checker.compare(f"{policy} snapshots change nothing", _snapshotted(setup, Policies(policy)), unobserved, sides)
    if hasattr(setup.reference.model, "named_modules"):
        checker.compare("probes change nothing", _probed(setup, checker), unobserved, ("probed", "unobserved"))
    else:
        checker.add(Check("probes change nothing", None, "The runtime has no `model` whose modules could be probed."))


def _snapshotted(setup: Setup, policies: Policies) -> Dump:
    trial, held = setup.prefilled(), []
    for token in setup.decoded:
        # Held to the end, as a server's would be: a live snapshot keeps MLX from reusing the buffer.
        taken = setup.reference.capture(trial.cache, None, None, policies)
        held.append((taken, setup.reference.bank(trial.cache, policies)))
        if not taken.has_lazy_snapshot:
            _ = taken.tensors
        trial.forward([token])
    for taken, _bank in held:
        _ = taken.tensors
    return trial.capture().dump()


def _probed(setup: Setup, checker: Checker) -> Dump:

    trial = setup.trial()
    with setup.reference.backend.probing(setup.reference.runtime.named_layers, trial.cache) as probes:
        trial.prefill(setup.prompt).decode(setup.decoded)
    if not probes.count:
        raise CacheOracleError("No probe fired. Check that the runtime's forward calls the modules of its `model`.")
    checker.facts["probes"] = probes.count
    return trial.capture().dump()
