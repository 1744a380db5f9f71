"""A replica turned into commands, and an engine's log turned into a cause."""
