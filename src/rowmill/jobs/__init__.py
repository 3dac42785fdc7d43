"""Jobs: every row of an input through a task, with a journal to resume from."""
