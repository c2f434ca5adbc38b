"""One home for each model family. Other code reaches them through `registry`."""
