"""Work on a bare ONNX graph: run it, cut it, find the node at fault, and rewrite it."""
