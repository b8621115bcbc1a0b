"""Dropping activations, and computing them again."""
