"""Running the reference model. This is the only package that imports MLX."""
