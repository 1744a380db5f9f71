"""A running server's effects: the control loop, the planner's processes, the nodes and the admin routes."""
