"""Number formats, and tensors stored in them."""
