from classifier import classifier, in_empty_folder  # noqa: F401
from own_code import store  # noqa: F401
from shipped import jobs  # noqa: F401
from tasks import tasks  # noqa: F401
from vocoder import speech  # noqa: F401
