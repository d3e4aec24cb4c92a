"""Between the caches: every probe of a prefill, or the making of one element."""
