"""`load`, and the model that it returns."""
