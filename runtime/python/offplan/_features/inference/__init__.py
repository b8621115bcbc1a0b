"""Scripts that have no backward pass."""
