"""The HTTP front: routing, streaming and keys. Starts no process."""
