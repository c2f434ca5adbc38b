"""A job's results as a table, beside the input's columns."""
