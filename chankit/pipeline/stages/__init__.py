"""The kinds of stage. Each describes itself once, and adds its workers to any number of runs."""
