"""Scoring a model, or another tool's masks, on cases; and publishing the result."""
