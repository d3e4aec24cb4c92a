"""The files that `torch.save` writes, read without PyTorch."""
