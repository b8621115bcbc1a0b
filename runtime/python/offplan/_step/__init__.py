"""Follows the script through a step, and tells the engine and the features where it is."""
