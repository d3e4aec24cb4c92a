"""Find a single MLX operation by name, and run its forward and backward on given bits."""
