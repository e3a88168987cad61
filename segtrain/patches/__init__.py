"""From the cache to a batch on the device: choosing, cutting and augmenting patches."""
