"""From a model and a scan to a mask, slab by slab."""
