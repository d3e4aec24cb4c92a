"""Each detector proposes hypotheses about a tensor that differs. `replay.py` tests them."""
