"""Finding the masks that are likely to be wrong, using models that were not trained on them."""
