"""Small GGUF files: mixes of number formats, and rounding that is calibrated on text."""
