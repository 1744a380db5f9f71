"""One node: its processes, probes, downloads, hardware and logs. It never decides what should run."""
