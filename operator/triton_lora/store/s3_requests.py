"""What every request to an S3 server needs beyond boto3's own handling."""

import base64
import hashlib
import random
from typing import Any

from botocore.hooks import BaseEventHooks

_MIB = 2**20
# The waits between them add up to 3 s at most, which a reconcile can afford.
_BUSY_ATTEMPTS = 5
_FIRST_WAIT_SECONDS = 0.2


def register(events: BaseEventHooks) -> None:
    for operation in ("PutObject", "UploadPart"):
        events.register(f"before-call.s3.{operation}", _add_md5)
    # The stubs do not know that this event's handlers answer.
    events.register("needs-retry.s3", _wait_if_busy)  # type: ignore[arg-type]


def _add_md5(params: dict[str, Any], **_: Any) -> None:
    """AWS demands a checksum in a bucket with Object Lock, and every server knows this one."""
    body, digest = params["body"], hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        start = body.tell()
        while piece := body.read(_MIB):
            digest.update(piece)
        body.seek(start)
    params["headers"]["Content-MD5"] = base64.b64encode(digest.digest()).decode()


def _wait_if_busy(response: Any, attempts: int, **_: Any) -> float | None:
    """The seconds until the next attempt, where the server is up and asks for one."""
    if response is None or attempts >= _BUSY_ATTEMPTS:
        return None
    answer, parsed = response
    # AWS says so while another conditional write or a delete of the same key is under way.
    is_racing = parsed.get("Error", {}).get("Code") == "ConditionalRequestConflict"
    if is_racing or answer.status_code in (429, 500, 503):
        return random.uniform(0, _FIRST_WAIT_SECONDS * 2 ** (attempts - 1))
    return None
