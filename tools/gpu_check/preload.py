"""The fork server imports this, so that the tasks share one import of PyTorch. Nothing here may start CUDA."""

import contextlib
import faulthandler
import importlib

MOST_SECONDS = 90

faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
# Each task that needs PyTorch then meets the same error, and reports it.
with contextlib.suppress(Exception):
    importlib.import_module("torch")
faulthandler.cancel_dump_traceback_later()
