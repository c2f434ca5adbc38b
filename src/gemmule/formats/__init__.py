"""One folder for each container, with its reader and its writer. None knows a family."""
