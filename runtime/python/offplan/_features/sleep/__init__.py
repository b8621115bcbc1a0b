"""Sleep and wake."""
