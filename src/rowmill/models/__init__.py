"""Finds and reads checkpoints and adapters, and describes each architecture in one file."""
