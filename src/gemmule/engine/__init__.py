"""Scheduler, paged cache and sampler. It knows no file format and no model family."""
