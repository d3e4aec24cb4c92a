"""One operation over every input that matters, held to its own contracts."""
