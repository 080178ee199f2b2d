"""What carries a run's items: links, stations and their workers. It knows no kind of stage."""
