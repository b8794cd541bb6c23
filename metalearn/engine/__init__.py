"""Ranks, optimisers, checkpoints, scoring, and the one training loop."""
