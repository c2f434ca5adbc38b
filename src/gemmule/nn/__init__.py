"""The `Ops` protocol, and the blocks, towers and heads that are written against it."""
