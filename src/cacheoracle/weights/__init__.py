"""Reads checkpoints, and audits a converted one against its original. No model is run."""
