"""Logs a problem once, however often a loop meets it."""

import logging


class Warnings:
    def __init__(self, log: logging.Logger) -> None:
        self._log, self._last = log, ""

    def __call__(self, problem: str) -> None:
        if problem != self._last:
            self._last = problem
            self._log.warning("%s", problem)

    def clear(self) -> None:
        self._last = ""
