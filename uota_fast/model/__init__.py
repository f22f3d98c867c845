"""Loading CLIP, and the modules that turn pixels into verdicts."""
