"""Scores, the report and the paper's experiments."""
