"""Text to token ids and back, with the sentencepiece and tokenizers libraries behind one interface."""
