"""Active labelling: which images to ask about, and what to learn from the answers."""
