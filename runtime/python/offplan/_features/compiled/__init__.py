"""Ticks within the code that Inductor generates."""
