"""The live driver of the scheduler core: a child process of each controller, and its recording."""
