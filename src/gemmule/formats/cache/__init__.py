"""The weights cache: a whole model after `quantize`, so that the next start needs neither the work nor the source."""
