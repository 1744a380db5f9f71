"""The public functions. Each wires the other folders together, and none prints."""
