"""Pure functions of data: batches, orders and seeds."""
