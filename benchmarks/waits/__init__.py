"""Whole commands, each timed beside the stock script that does the same job."""
