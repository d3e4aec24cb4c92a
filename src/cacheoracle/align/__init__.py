"""Two dumps go in and pairs of tensors come out. `pairing.align` lists the steps."""
