"""Plans, findings and status as text and HTML. Computes no figure."""
