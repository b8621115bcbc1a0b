"""The one door to PyTorch's private interfaces."""
