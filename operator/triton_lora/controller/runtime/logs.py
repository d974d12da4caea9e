"""The operator's log: one JSON object a line, or text."""

import json
import logging
from datetime import UTC, datetime

from triton_lora.controller.runtime.queue import Key


class JsonFormatter(logging.Formatter):
    """A Key among a message's arguments becomes the fields `kind`, `namespace` and `name`."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        entry = {
            "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if key := next((each for each in record.args or () if isinstance(each, Key)), None):
            entry |= key._asdict()
        if reason := getattr(record, "reason", None):
            entry["reason"] = reason
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logs(format: str, level: str) -> None:
    handler, text = logging.StreamHandler(), "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(JsonFormatter() if format == "json" else logging.Formatter(text))
    # Libraries stay at warnings: below that, botocore prints the headers that it signs.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("triton_lora").setLevel(level.upper())
    logging.captureWarnings(True)
