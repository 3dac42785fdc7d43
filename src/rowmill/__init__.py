"""Run a language model over every row of a file."""
