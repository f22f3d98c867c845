"""The frozen ViT on Triton kernels, with a hand-written backward that saves only what input gradients need."""
