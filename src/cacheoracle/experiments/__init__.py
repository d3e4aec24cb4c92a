"""Runs of the reference, then judged."""
