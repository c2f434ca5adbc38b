"""What several families read and write in the same way."""
