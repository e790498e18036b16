"""A controller's files, which restore and the simulator also read."""
