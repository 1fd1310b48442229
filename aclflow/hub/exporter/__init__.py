"""The program that converts a PyTorch model to ONNX. It runs as a child process, and only it imports torch."""


class Refused(Exception):
    """Raised when a model cannot be exported. The message is meant for the user."""


def reason(error: BaseException) -> str:
    """Returns one line that says what went wrong. PyTorch wraps the cause of a failed export in pages of advice."""
    while error.__cause__ and not isinstance(error, Refused):
        error = error.__cause__
    kind = "" if isinstance(error, Refused) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())
