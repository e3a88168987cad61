"""Guessing the patterns of a folder that nobody has described, for `segtrain init`."""
