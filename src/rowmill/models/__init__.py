"""Checkpoints, adapters and one short file an architecture."""
