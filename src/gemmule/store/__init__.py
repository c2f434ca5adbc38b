"""What users do with the model store: pull, create, copy and show. `sources/` has its format."""
