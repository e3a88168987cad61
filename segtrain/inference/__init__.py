"""Sliding-window inference, from a scan to its mask.

A scan is streamed through the network in slabs of consecutive slices, so the scores of the whole
scan are never in memory at once. Start at `segmenter.py`. These terms are used throughout:

- scores: logits with the class axis last, as (slice, row, column, output).
- working grid: the scan once it is reoriented, cropped and resampled to a model's spacing.
- patch and window: the network's input, and the region that it predicts. They are the same in 3D.
  In 2.5D, the network predicts only the middle slice of its patch.
- layer: the windows that cover the same slices.
- thickness: the number of slices that are resampled or decoded at once.
- `Slab`: the ring buffer that accumulates the scores of the slices that are not finished yet.
"""

import os
from pathlib import Path

# A window's feature maps are too large for malloc to reuse, so each one causes new page faults,
# which are much cheaper with huge pages. Torch reads this variable when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
