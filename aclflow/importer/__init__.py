"""Reads ONNX models as layers. It imports `onnx`, so it is itself imported only when a model is."""
