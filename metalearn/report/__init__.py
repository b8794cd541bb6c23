"""Views of what is on disk: a grid's tables, and W&B."""
