"""Cases: finding, checking, splitting, preprocessing and caching them."""
