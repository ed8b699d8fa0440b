"""How the exporter fails."""


class ExportError(Exception):
    """The module cannot be saved so that it trains as it does in Python. Nothing was written."""


def describe(error: Exception) -> str:
    """The cause, and the user's line, without TorchScript's chain of callers."""
    if isinstance(error, ExportError):
        return str(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    marks = [i for i, line in enumerate(lines) if line.endswith("<--- HERE")]
    places = [i for i, line in enumerate(lines) if line.lstrip().startswith('File "')]
    if not marks or not places or places[0] > marks[0]:
        return f"{type(error).__name__}: {' '.join(lines[:3])}"
    if "TorchScript interpreter" in lines[0]:  # In an error at run time, the cause comes last.
        cause, place, mark = lines[-1], places[-1], marks[-1]
    else:
        cause, place, mark = " ".join(lines[: min(places[0], 3)]), places[0], marks[0]
    return f"{cause.rstrip(': ')} ({lines[place].strip()}: `{lines[mark - 1].strip()}`)"
