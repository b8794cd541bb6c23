"""Typed settings, and how they are read from YAML and the command line."""
