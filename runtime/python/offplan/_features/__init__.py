"""What a run can do besides moving buffers. No feature imports another, or the session."""
