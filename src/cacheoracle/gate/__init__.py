"""Gates, which keep parity on every commit, and their receipts."""
