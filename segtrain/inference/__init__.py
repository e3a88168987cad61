"""From a model and a scan to a mask, slab by slab."""

import os
from pathlib import Path

# A window's feature maps are too large for malloc to keep, so each is faulted in afresh. In huge
# pages that takes a small part of the time. Torch reads this once, when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
