"""Engines in other processes, behind one protocol."""
