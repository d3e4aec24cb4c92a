"""Why two dumps differ: one file per family of causes."""
