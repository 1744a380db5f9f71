"""Retries a request, or continues its stream, when its engine fails."""
