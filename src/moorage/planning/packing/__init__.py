"""Where all the replicas go."""
