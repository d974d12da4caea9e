"""Source addresses, parsed in one place so that what is allowed is exactly what is fetched."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from triton_lora.errors import Refusal

_HUB_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_HUB = re.compile(
    rf"(?P<repo>{_HUB_NAME}(/{_HUB_NAME})?)(@(?P<revision>refs/pr/[0-9]+|[^/@]+))?(/(?P<path>.*))?"
)
_S3 = re.compile(r"(?P<bucket>[a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(/(?P<path>.*))?")


@dataclass(frozen=True)
class Address:
    scheme: str
    root: str
    """The Hugging Face repository or the bucket."""
    path: str = ""
    """A file or folder below the root, with no slash at either end."""
    revision: str | None = None

    @property
    def segments(self) -> tuple[str, ...]:
        return tuple(part for part in f"{self.root}/{self.path}".split("/") if part)

    def is_within(self, other: "Address") -> bool:
        return (
            self.scheme == other.scheme
            and self.segments[: len(other.segments)] == other.segments
            and other.revision in (None, self.revision)
        )


def parse_address(uri: str) -> Address:
    scheme, _, rest = uri.partition("://")
    if not uri.isprintable() or "\\" in uri:
        raise _invalid(uri, "remove its control characters and backslashes")
    if scheme == "hf":
        if not (match := _HUB.fullmatch(rest)):
            raise _invalid(uri, "write hf://org/repo, then optionally @revision and /path")
        revision = match["revision"] and _plain_path(uri, unquote(match["revision"]))
        return Address(scheme, match["repo"], _plain_path(uri, match["path"]), revision)
    if scheme == "s3":
        if not (match := _S3.fullmatch(rest)):
            raise _invalid(uri, "write s3://bucket/path, with a valid bucket name")
        return Address(scheme, match["bucket"], _plain_path(uri, match["path"]))
    raise _invalid(uri, "start it with hf:// or s3://")


def parse_prefix(prefix: str) -> Address:
    """Like an address, but a bare scheme stands for everything under it."""
    scheme, _, rest = prefix.partition("://")
    return parse_address(prefix) if rest else Address(scheme, "")


def _plain_path(uri: str, path: str | None) -> str:
    path = (path or "").removesuffix("/")
    # A server may decode and then resolve dots, and so serve what lies outside an allowed prefix.
    if path and {"", ".", ".."} & set(unquote(path).replace("\\", "/").split("/")):
        raise _invalid(uri, "remove its empty, '.' and '..' segments")
    return path


def _invalid(uri: str, fix: str) -> Refusal:
    return Refusal("InvalidSource", f"{uri!r} is not a valid source address: {fix}.")
