"""Where a stage's calls run, if not on its own threads."""
