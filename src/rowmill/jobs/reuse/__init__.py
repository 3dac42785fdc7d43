"""Computing an answer once: within a job, and with --reuse from one job to the next."""
