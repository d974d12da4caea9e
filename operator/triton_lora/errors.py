"""The two kinds of failure. The kind decides whether the work is tried again."""


class TritonLoraError(Exception):
    """A failure to show as it is: a CamelCase reason, and a message with the cause and the fix."""

    def __init__(self, reason: str, message: str) -> None:
        # A name from a user's file may hold half a surrogate pair, which no log or status takes.
        message = message.encode(errors="backslashreplace").decode()
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class Refusal(TritonLoraError):
    """The input is wrong, so another try would fail in the same way."""


class Outage(TritonLoraError):
    """Something that we depend on did not answer, so another try may work."""


class StoreError(Outage):
    """The S3 server did not answer, or answered with a fault of its own."""
