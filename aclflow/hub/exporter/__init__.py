"""The program that converts a PyTorch model to ONNX. It runs as a child process, and only it imports torch."""


class Refused(Exception):
    """Raised when a model cannot be exported. The message is meant for the user."""
