"""Scores of a mask against its reference, and statistics over cases."""
