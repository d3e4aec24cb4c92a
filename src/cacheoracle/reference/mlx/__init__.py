"""This is the MLX back end. Only these modules import MLX."""
