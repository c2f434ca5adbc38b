"""From a model's name to its files on this machine. Nothing here looks into weights."""
