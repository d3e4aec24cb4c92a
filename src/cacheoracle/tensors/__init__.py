"""Dtypes, bit views, hashes, and the Tensor and Dump that every other part passes around."""
