"""The frontend for ONNX. It imports no torch."""
