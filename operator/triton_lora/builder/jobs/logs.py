"""Keeps a Job's log in the store, where it outlives the pod."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from triton_lora.errors import Outage

FORMAT = "%(asctime)s %(message)s"
# A pod that is killed for memory cannot save its log, so this much of its log can be lost.
_SAVE_SECONDS = 2.0
_LINES_KEPT = 5000
_LONGEST_LINE = 8000


class StoredLog(logging.Handler):
    def __init__(self, save: Callable[[bytes], None]) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(FORMAT))
        self._save = save
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._saved = b""
        self._ending = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, daemon=True)
        self._saver.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record)[-_LONGEST_LINE:])

    def finish(self, keep: bool) -> None:
        self._ending.set()
        self._saver.join()
        if keep or self._saved:
            self._save_if_changed()

    def _keep_saving(self) -> None:
        while not self._ending.wait(_SAVE_SECONDS):
            self._save_if_changed()

    def _save_if_changed(self) -> None:
        text = "".join(f"{line}\n" for line in list(self._lines)).encode(errors="replace")
        if text != self._saved:
            with suppress(Outage):  # the pod's own log still has it
                self._save(text)
                self._saved = text
