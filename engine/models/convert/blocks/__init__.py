"""The blocks that graphs are built from. They own the ONNX nodes, and each provider's workarounds."""
