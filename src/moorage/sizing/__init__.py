"""A model's shape, an engine's profile, and the bytes that the two need together."""
