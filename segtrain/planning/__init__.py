"""From a config and the data's statistics to a plan with no `auto` left."""
