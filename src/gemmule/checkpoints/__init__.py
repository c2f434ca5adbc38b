"""Where a format's tensors and metadata meet a family: from files to a `Checkpoint`, and back."""
