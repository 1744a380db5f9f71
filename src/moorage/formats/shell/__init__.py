"""Enough of a shell to learn which commands a script would run, without running any."""
