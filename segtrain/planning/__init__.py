"""From a config and a statistics of the data to a plan with no `auto` left."""
