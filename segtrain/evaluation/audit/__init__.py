"""Finding the masks that are likely to be wrong, with a model that never saw them."""
