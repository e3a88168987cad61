"""The run folder: its files and lock, the training budget and history, and resuming."""

from segtrain.runs.folder import Run
