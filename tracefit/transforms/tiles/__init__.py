"""Running the ops whose rows are independent a tile at a time, and attention a group of heads at a time."""
