"""Gemma 4 in folders and GGUF. Its layers differ from one another, and it has weights that no older family has."""
