"""Guess the path patterns of an undescribed folder of scans, for `segtrain init`.

`families` groups the files by pattern. `interpretations` decides which families are channels and
which are masks, using the voxel checks in `evidence`. `settings` turns that into a `data` section.
"""
