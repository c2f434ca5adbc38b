"""From a checkpoint to the files of another format. A writer plans them; nothing is read or written yet."""
