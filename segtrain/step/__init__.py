"""One training step: its gradient and update, by any execution, path and number of ranks."""
