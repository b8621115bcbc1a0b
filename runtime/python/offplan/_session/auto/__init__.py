"""Records, plans and goes on in one process, and learns as the script changes."""
