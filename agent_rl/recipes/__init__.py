"""Recipes: the settings of a run."""
