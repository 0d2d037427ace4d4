"""Work on an ONNX graph without GenAI: run it, cut subgraphs from it, find the node at fault, and rewrite it."""
