"""A CLIP ViT with 8-bit matrix products, as an ONNX graph: fast embedding on the CPU, and what export writes."""
