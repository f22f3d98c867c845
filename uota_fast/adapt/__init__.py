"""Unsupervised adaptation: anchors, the recipes and the training loop."""
