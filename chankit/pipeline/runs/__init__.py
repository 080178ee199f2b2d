"""A run as its consumer sees it."""
