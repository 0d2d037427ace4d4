"""The backend `direct`: our own decode loop on plain ONNX Runtime, with a module for each kind of device."""
