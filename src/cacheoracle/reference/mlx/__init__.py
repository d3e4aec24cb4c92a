"""The MLX back end. Only these modules import MLX."""
