"""The detector of faults in the rotary embedding. Start with `detect.py`."""
