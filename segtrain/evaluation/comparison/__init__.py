"""Runs side by side: their scores on the same cases, and whether they differ."""
