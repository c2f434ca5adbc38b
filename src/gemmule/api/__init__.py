"""What `gemmule` exports."""

import logging

# Python prints a warning to stderr unless the program has set up logging itself.
notices = logging.getLogger("gemmule")
