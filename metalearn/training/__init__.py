"""What a stage is, and training one."""
