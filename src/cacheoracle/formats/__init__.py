"""Each format has one reader, which takes a file and gives its tensors as they are stored."""
