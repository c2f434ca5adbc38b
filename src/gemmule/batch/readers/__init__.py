"""A job's input as records, whatever its format."""
