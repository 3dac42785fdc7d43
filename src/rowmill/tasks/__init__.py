"""What is asked of an item: it is encoded to requests, and their results become its fields."""
