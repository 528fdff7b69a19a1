"""Engines sample token ids from a policy."""
