"""Markdown on a terminal, drawn as it arrives. An answer keeps its own lines and numbers."""
