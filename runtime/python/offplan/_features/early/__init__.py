"""Runs the script's optimizer during backward, on stand-ins that `step` then commits or discards."""
