"""Voxels: case statistics, checks, classes, splits, preprocessing and the cache."""
