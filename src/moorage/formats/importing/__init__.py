"""The same deployment as a moorage.yaml."""
