"""Implementations of `Ops` that run."""
