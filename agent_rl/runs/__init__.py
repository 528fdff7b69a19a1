"""Runs: wiring the services together, the training loop, and what a run keeps on disk."""
