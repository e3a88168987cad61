"""The run folder: its files, its lock, its status, and what may change on resuming."""

from segtrain.runs.folder import Run as Run
