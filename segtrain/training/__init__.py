"""A run: its set-up, its loop, recovering from failures, checkpoints and folds."""
