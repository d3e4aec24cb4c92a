"""Random faults that no catalogue has. `tools/mistake-table --unlisted N` runs more seeds."""

import pytest
from port.unlisted import CAUGHT, FAINT, REFUSED, draw_unlisted


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_no_fault_passes_above_the_stated_bound_or_gets_a_false_proof(tmp_path, seed):
    fault = draw_unlisted(tmp_path, seed)
    outcome, said = fault.check(tmp_path / "native")
    # Only a tensor under an unusual name is a reason to give no verdict.
    assert outcome in (CAUGHT, FAINT) or (outcome == REFUSED and fault.name), f"{outcome}: {said}\n{fault.describe()}"
