"""Batches, the training step, its guard, the loop and checkpoints."""
