"""What gemmule has to tell that is no error."""

import logging

# Python prints a warning to stderr unless the program has set up logging itself.
notices = logging.getLogger("gemmule")
