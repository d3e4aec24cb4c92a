"""Pairing the tensors of two dumps, and the one streaming comparison."""
