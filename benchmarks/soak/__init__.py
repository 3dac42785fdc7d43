"""The parts of kill_soak.py."""
