"""Single MLX operations: finding one by name, and running its forward and backward on given bits."""
