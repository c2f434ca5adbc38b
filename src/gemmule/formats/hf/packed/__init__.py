"""Packed safetensors, which keep a matrix as codes in one tensor and scales in others. A module for each producer."""
