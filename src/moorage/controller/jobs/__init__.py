"""The planner's work for the controller. A job is plain data with a pure `run`, done in a process of its own."""
