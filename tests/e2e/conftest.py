from shipped import jobs  # noqa: F401
from vocoder import speech  # noqa: F401
