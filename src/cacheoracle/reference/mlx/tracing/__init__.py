"""Looking between the caches of any MLX model, without editing it: probes, and the tape of single operations."""
