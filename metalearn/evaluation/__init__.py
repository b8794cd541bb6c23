"""Measuring a model: support draws, ways to adapt, scoring and prediction."""
