"""Two dumps in, one result out."""
