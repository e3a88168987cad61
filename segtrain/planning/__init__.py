"""From a config and a survey of the data to a plan with no `auto` left."""
