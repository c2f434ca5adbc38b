"""Gemma 4's own way with tools and thoughts."""
