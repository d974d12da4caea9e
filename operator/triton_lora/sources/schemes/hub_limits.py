"""Waits out the Hub's rate limit, whose window is longer than all of a Job's tries."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

T = TypeVar("T")

_WINDOW_SECONDS = 300
_UNSTATED_SECONDS = 60
# Other clients behind the same address may use up the next window too.
_MOST_SECONDS = 2 * _WINDOW_SECONDS


def within_rate_limit(ask: Callable[[], T]) -> T:
    waited = 0
    while True:
        try:
            return ask()
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            seconds = _seconds_to_wait(error)
            if seconds is None or waited >= _MOST_SECONDS:
                raise
        log.warning("The Hub limits our requests. Waiting %d s; a token raises the limit.", seconds)
        time.sleep(seconds)
        waited += seconds


def _seconds_to_wait(error: BaseException) -> int | None:
    # hf_hub_download wraps the HTTP error of its first request.
    cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
    if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code != 429:
        return None
    headers, seconds = cause.response.headers, _UNSTATED_SECONDS
    if (after := headers.get("Retry-After", "")).isdecimal():
        seconds = int(after)
    elif limit := parse_ratelimit_headers(headers):
        seconds = limit.reset_in_seconds
    # The header is rounded down.
    return min(seconds, _WINDOW_SECONDS) + 1
