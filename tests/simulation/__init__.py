"""The real controller and planner, run against fake agents and gateways on a simulated clock. Start at `world`."""
