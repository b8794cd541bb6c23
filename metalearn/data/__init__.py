"""Where examples come from, how they are read and stored, and how they are drawn."""
