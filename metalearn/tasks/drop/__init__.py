"""Discrete reasoning over passages (DROP): the answer is a number, a date, or one or more spans."""
