"""Batch jobs: every row of a data set through one model, into a file that a later run can complete."""
