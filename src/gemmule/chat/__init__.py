"""From messages and tools to tokens, and from tokens back to text and calls."""
