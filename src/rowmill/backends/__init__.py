"""A few operations behind one protocol."""
