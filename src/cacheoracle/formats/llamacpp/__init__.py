"""The session and sequence files of llama.cpp."""
