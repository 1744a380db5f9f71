"""Node agents, the hosts they live on, and the controller that keeps a plan running."""
