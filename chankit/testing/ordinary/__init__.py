"""What `stdlib=True` and `lines=` add: the simulation of code that makes no chankit call."""
