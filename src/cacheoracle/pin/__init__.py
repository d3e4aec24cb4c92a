"""What a run of the reference is made of, and whether it is still what was pinned. Nothing here imports MLX."""
