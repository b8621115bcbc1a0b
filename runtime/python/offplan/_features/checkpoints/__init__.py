"""Spares the script's own checkpoints the costly calls whose results a plan keeps."""
