"""With whose credentials a source is read, and how far it may lead."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from triton_lora.api.addresses import Address
from triton_lora.errors import Refusal

if TYPE_CHECKING:
    from triton_lora.store.s3 import Connection


@dataclass(frozen=True)
class Access:
    s3: "Connection | None" = None
    endpoint: str | None = None
    """The Hugging Face server, where it is not the public one."""
    token: str | None = field(default=None, repr=False)
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    volume: Path | None = None
    """Where the claim of a pvc:// address is mounted."""
    allowed: tuple[Address, ...] | None = None
    """Where redirects, links and neighbouring files may lie. None is anywhere."""

    def permits(self, place: Address, start: Address) -> bool:
        """Whether reading `start`, which the caller has already judged, may lead to `place`."""
        return self.allowed is None or any(place.is_within(p) for p in (start, *self.allowed))


def plain_token(token: str | None) -> str | None:
    """Fit for a header: HTTP clients quote a value that is not, and so would leak it."""
    # A Secret made from a file ends in a newline.
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Refusal("SourceDenied", "The token has characters that no token has: copy it again.")
    return token or None
