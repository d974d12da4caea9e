"""Source addresses, parsed in one place so that what is allowed is exactly what is fetched."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import quote, unquote

from triton_lora.errors import Refusal

_HUB_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_HUB = re.compile(
    rf"(?P<repo>{_HUB_NAME}(/{_HUB_NAME})?)(@(?P<revision>refs/pr/[0-9]+|[^/@]+))?(/(?P<path>.*))?"
)
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_HUB_PAGE = re.compile(
    rf"(?!datasets/|spaces/)(?P<repo>{_HUB_NAME}(/{_HUB_NAME})?)"
    r"(/(tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<path>.*))?)?"
)
_S3 = re.compile(r"(?P<root>[a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(/(?P<path>.*))?")
_PVC = re.compile(r"(?P<root>[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?)(/(?P<path>.*))?")
_HOST = (
    r"(?P<host>[A-Za-z0-9]([A-Za-z0-9._-]{0,251}[A-Za-z0-9])?|\[[0-9A-Fa-f:.]{2,45}\])"
    r"(:(?P<port>[0-9]{1,5}))?"
)
_HTTPS = re.compile(rf"{_HOST}(/(?P<path>[^?#]*))?(\?(?P<query>[^#]*))?(#.*)?")
_OCI = re.compile(
    rf"{_HOST}(/(?P<path>[a-z0-9][a-z0-9._/-]*)"
    r"(:(?P<tag>[A-Za-z0-9_][A-Za-z0-9._-]{0,127}))?(@(?P<digest>sha256:[0-9a-f]{64}))?)?/?"
)
_LOGIN = re.compile(r"[^/]*@|[^/]*:(?![0-9]+/).*@", re.DOTALL)
# Each scheme's pattern, and the fix for an address that does not match it.
_SCHEMES = {
    "hf": (_HUB, "write hf://org/repo, then optionally @revision and /path"),
    "s3": (_S3, "write s3://bucket/path, with a valid bucket name"),
    "pvc": (_PVC, "write pvc://claim/path, with a valid claim name"),
    "https": (_HTTPS, "write https://host/path, and keep any password in a Secret"),
    "oci": (_OCI, "write oci://registry/repository, in lower case, then :tag or @digest"),
}


@dataclass(frozen=True)
class Address:
    scheme: str
    root: str
    """The Hugging Face repository, the bucket, the claim, or the host with its port."""
    path: str = ""
    """A file, folder or OCI repository below the root, with no slash at either end."""
    revision: str | None = None
    """A Hugging Face branch, tag or commit, or an OCI tag or digest."""
    query: str = field(default="", repr=False)
    """The query of an https:// address. It often holds a signature, so it is never shown."""

    @property
    def segments(self) -> tuple[str, ...]:
        return tuple(part for part in f"{self.root}/{self.path}".split("/") if part)

    def is_within(self, other: "Address") -> bool:
        return (
            self.scheme == other.scheme
            and self.segments[: len(other.segments)] == other.segments
            and other.revision in (None, self.revision)
        )

    def __str__(self) -> str:
        """Returns the address without its query. The text is safe to show, and parses back."""
        start, path = f"{self.scheme}://{self.root}", self.path and f"/{self.path}"
        if not self.revision:
            return start + path
        if self.scheme == "oci":
            return f"{start}{path}{'@' if ':' in self.revision else ':'}{self.revision}"
        revision = quote(self.revision, safe="")
        # Unescaped, a branch named "refs" with a folder "pr/1" would parse as a pull request.
        read = _HUB.fullmatch(f"{self.root}@{revision}{path}")
        if read and read["revision"] != revision:
            revision = f"%{ord(revision[0]):02X}{revision[1:]}"
        return f"{start}@{revision}{path}"


def parse_address(uri: str) -> Address:
    address = _parse(uri)
    if address.scheme == "oci" and not address.path:
        raise _invalid(uri, "add a repository, as in oci://registry/repository:tag")
    return address


def parse_prefix(prefix: str) -> Address:
    """Parses an allowed prefix. A bare scheme or registry stands for everything under it."""
    scheme, separator, rest = prefix.partition("://")
    if separator and not rest and scheme in _SCHEMES:
        return Address(scheme, "")
    address = _parse(prefix)
    if address.query:
        raise _invalid(prefix, "remove the query, which a prefix cannot restrict")
    return address


def hub_address_of(address: Address) -> str | None:
    """Returns the hf:// address of a Hugging Face page, as copied from a browser."""
    is_hub = address.scheme == "https" and address.root in _HUB_HOSTS
    page = _HUB_PAGE.fullmatch(address.path) if is_hub else None
    if page is None:
        return None
    revision = unquote(page["revision"]) if page["revision"] not in (None, "main") else None
    return str(Address("hf", page["repo"], unquote(page["path"] or ""), revision))


@lru_cache(maxsize=256)
def _parse(uri: str) -> Address:
    scheme, _, rest = uri.partition("://")
    if not uri.isprintable() or "\\" in uri:
        raise _invalid(uri, "remove its control characters and backslashes")
    if scheme not in _SCHEMES:
        raise _invalid(uri, "start it with hf://, s3://, https://, pvc:// or oci://")
    pattern, fix = _SCHEMES[scheme]
    if not (match := pattern.fullmatch(rest)):
        raise _invalid(uri, fix)
    path = _plain_path(uri, match["path"])
    if scheme == "hf":
        revision = match["revision"] and _plain_path(uri, unquote(match["revision"]))
        if revision == "":
            raise _invalid(uri, "name a branch, tag or commit after the @")
        return Address(scheme, match["repo"], path, revision)
    if scheme == "https":
        return Address(scheme, _host(uri, match), path, query=match["query"] or "")
    if scheme == "oci":
        return Address(scheme, _host(uri, match), path, match["digest"] or match["tag"])
    return Address(scheme, match["root"], path)


def _host(uri: str, match: re.Match[str]) -> str:
    """Returns the host and port in one canonical spelling, so that prefixes compare as text."""
    port = int(match["port"] or 443)
    if not 0 < port < 2**16:
        raise _invalid(uri, "give a port from 1 to 65535")
    return match["host"].lower() + ("" if port == 443 else f":{port}")


def _plain_path(uri: str, path: str | None) -> str:
    path = (path or "").removesuffix("/")
    # A server may decode (a proxy before it too), drop ";parameters" and then resolve dots, and so
    # serve what lies outside an allowed prefix.
    segments = unquote(unquote(path)).replace("\\", "/").split("/")
    if path and {"", ".", ".."} & {segment.partition(";")[0] for segment in segments}:
        raise _invalid(uri, "remove its empty, '.' and '..' segments")
    return path


def _invalid(uri: str, fix: str) -> Refusal:
    scheme, _, rest = uri.partition("://")
    # A password may hold any character, so nothing can be shown of an address that has one.
    has_login = scheme != "hf" and _LOGIN.match(rest)
    shown = f"{scheme}://...@..." if has_login else re.split(r"[?#]", uri)[0]
    return Refusal("InvalidSource", f"{shown!r} is not a valid source address: {fix}.")


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
