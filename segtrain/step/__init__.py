"""One training step: sampling patches, augmenting them, the gradient and the update."""
