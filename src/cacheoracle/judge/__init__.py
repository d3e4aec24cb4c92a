"""Two dumps go in, and one result comes out."""
