from vocoder import speech  # noqa: F401
