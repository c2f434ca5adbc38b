"""Hugging Face folders, and the adapters of PEFT and mlx-lm."""
