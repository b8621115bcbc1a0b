"""Puts a run and its features together, for a recording or for a plan."""
