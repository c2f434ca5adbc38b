"""PaliGemma 1 and 2."""
