"""llama.cpp's session and sequence files: their layout, their tensors, and their place beside another dump."""
