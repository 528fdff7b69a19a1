"""Tasks: reading them, holding some out, and choosing the next."""
