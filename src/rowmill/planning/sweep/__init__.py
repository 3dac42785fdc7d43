"""`rowmill sweep`: time against the number of samples, measured and explained."""
