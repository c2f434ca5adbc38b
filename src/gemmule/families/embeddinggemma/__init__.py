"""EmbeddingGemma: decoders that read both ways, and whose hidden states are pooled into one vector."""
