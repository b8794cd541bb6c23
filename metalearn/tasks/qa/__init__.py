"""Extractive question answering: the answer is a span of the passage, or there is none."""
