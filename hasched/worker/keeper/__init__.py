"""The keeper: the long-lived process that owns a worker's journal and its jobs' processes."""
