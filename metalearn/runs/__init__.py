"""The folder of runs: planning its stages and evaluations, running them, and reading them back."""
