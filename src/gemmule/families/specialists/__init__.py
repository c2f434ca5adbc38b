"""Fine-tunes that keep their family's network and have prompts of their own. `lookup` finds them."""
