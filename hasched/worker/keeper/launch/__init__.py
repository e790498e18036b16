"""From an assignment to a command line, an environment and files."""
