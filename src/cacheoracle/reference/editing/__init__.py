"""Run the reference with some of its operations changed. The changes are written once, in NumPy, for every back end."""
