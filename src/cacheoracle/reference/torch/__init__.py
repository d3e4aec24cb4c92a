"""This is the PyTorch back end. Only these modules import torch, transformers and peft."""
