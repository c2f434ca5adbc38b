"""gemma.cpp's files. docs/sbs.md describes the format."""
