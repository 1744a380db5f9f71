"""What operators see and do: the admin routes, the dashboard and the metrics page."""
