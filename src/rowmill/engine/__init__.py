"""Requests, the scheduler, the prefix tree and sampling."""
