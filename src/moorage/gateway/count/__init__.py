"""Accounts for requests: to the metrics, the access log and the controller."""
