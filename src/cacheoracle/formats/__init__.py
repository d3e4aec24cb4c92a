"""Reading and writing dumps: one file per format, and the names and axes of foreign dumps."""
