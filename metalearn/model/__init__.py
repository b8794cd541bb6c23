"""A stock transformers model, the fast ways to run it, and its export."""
