"""From settings to named stages, and from a stage to its folder on disk."""
