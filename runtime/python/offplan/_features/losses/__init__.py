"""Lowers the peak around the logits of a large vocabulary."""
