"""Where items are computed: in this process, in a pool of workers, or on Ray."""
