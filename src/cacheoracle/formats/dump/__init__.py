"""The dump format that cacheoracle itself writes."""
