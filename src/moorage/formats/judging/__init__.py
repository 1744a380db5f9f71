"""What would become of a deployment in the hands of the tool that it was written for."""
