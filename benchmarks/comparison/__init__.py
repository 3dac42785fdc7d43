"""The parts of compare.py: what to run, in which order, and what to make of the results."""
