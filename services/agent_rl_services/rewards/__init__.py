"""Reward sources score finished episodes."""
