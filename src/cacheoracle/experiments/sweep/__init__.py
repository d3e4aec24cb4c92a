"""Two series of dumps, compared sample by sample."""
