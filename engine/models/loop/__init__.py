"""Rewrite a model's graph for the backend `direct`, which runs it on plain ONNX Runtime. The weights stay in place."""
