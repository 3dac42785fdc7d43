"""Estimates of memory and time, and sweeps that measure them."""
