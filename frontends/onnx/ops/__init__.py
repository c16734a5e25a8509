"""ONNX ops as the engine sees them: alike in every opset."""
