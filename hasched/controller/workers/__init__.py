"""The leader's side of the workers' connections."""
