"""The one streaming comparison of two tensors."""
