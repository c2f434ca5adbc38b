"""`Ops` that write a LiteRT graph. Importing any module here needs the litert extra."""
