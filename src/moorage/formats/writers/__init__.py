"""A plan, written for another platform. Each target has `findings(job)` and, if none is an error, `text(job)`."""
