"""Tables, statistics, figures and the analysis of representations."""
