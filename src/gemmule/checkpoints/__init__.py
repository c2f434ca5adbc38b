"""From files to a `Checkpoint`. Every quirk of naming and layout ends here."""
