"""A transformers model as a backbone with heads, the fast ways to run it, and its export."""
