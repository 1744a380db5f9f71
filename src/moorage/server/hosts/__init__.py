"""Where agents live: this machine, or a Ray cluster."""
