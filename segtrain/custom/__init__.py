"""Users' own networks and losses: naming, loading, trusting and checking them."""
