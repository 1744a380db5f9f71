"""What the core knows about the built-in engine, whose own process is `moorage.builtin`."""
