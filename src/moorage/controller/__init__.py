"""Every decision of a running server, as one pure function: `step(state, event)`. No I/O, no awaiting and no clock.

Start at `step`. `state`, `events` and `effects` are its nouns. `jobs` holds the work that it gives to the planner.
"""
