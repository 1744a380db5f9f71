"""A plan as a Ray Serve config file."""
