"""Training data, from files to the arrays that the network sees.

- `discovery/` finds the cases that a config names, and `guessing/` proposes a config for a folder.
- `images` and `masks` read one case, and `case_stats` summarises it.
- `dataset_stats` measures a whole data set. It derives the `classes`, makes the `splits`, and runs
  the `checks` and the search for `outliers`.
- `preprocessing` normalises and resamples a scan in `slabs`, and `cache` stores the result.
- `conversion` serves `segtrain convert`, and `phantoms` makes synthetic scans.
"""
