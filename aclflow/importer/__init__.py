"""Converts ONNX models into layers. It imports `onnx`, so it is itself imported only when a model is opened."""
