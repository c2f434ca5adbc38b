"""Hugging Face folders, and PEFT's adapters."""
