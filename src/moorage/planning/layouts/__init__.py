"""The ways that one replica could be split, and what each would take."""
