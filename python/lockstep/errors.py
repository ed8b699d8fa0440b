"""The package's errors."""


class InputError(ValueError):
    """A file or an argument is wrong. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """A run failed for a cause that may pass, or it diverged. `code` is the command's exit code."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class Stopped(SystemExit):
    """A signal or the time limit stopped the run, which has saved. The same call resumes it."""

    def __init__(self) -> None:
        super().__init__(75)
