"""convert, inspect, verify and bench."""
