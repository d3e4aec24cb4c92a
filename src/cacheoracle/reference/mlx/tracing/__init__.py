"""Look inside the layers of any MLX model without editing it, by probes and by a tape of single operations."""
