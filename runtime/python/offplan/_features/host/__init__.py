"""Updates on the host."""
