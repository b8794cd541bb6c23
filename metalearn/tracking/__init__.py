"""Weights & Biases, as a view of what is on disk."""
