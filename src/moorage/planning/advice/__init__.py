"""What to tell the user: refusals, remarks and fixes."""
