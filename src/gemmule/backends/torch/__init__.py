"""The PyTorch backend. Nothing imports it until a `torch:` device is asked for."""
