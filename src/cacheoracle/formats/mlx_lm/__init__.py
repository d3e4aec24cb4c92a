"""The prompt caches that mlx-lm saves."""
