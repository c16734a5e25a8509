"""What ONNX's ops are, and their other spellings."""
