"""Why two dumps differ. Start with `explain.py`, then `search.py` and `replay.py`."""
