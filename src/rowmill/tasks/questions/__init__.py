"""Typed questions, whose prompts rowmill writes."""
