"""Takes a request in: its connection, its key and its body."""
