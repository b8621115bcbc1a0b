"""Buffers, the devices that they are on, and what keeps them in place."""
