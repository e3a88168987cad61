"""Scoring a model on held-out or other data, comparing runs, and auditing masks."""
