"""Recipes: every stage from a data directory to a submission. See docs/recipes.md."""
