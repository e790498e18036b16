"""The `hasched` command: one table in `main`, and a module for each group of commands."""
