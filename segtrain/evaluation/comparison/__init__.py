"""Comparing the scores of several runs on the same cases, with significance tests."""
