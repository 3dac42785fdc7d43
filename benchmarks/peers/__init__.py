"""One runner for each engine. Each runs in its own environment, a process for each job."""
