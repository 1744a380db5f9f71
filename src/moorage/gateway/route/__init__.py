"""Finds a request its model, and a place on one of its replicas."""
