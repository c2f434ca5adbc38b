"""Gemma 3n: text and sound."""
