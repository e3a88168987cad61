"""Cases and their voxels: statistics, checks, classes, splits, preprocessing and the cache."""
