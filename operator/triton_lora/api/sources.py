"""Where files come from, and with whose credentials."""

import hashlib
import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from triton_lora.api.model import Model, SecretRef

Endpoint = Annotated[str, Field(max_length=253, pattern=r"^https?://[-A-Za-z0-9._:\[\]]+/?$")]
Region = Annotated[str, Field(max_length=63, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$")]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
_SCHEMES = "hf|s3|https|pvc|oci"
_LONGEST_URI = 1024
# A quoted or pasted address may end in a space, which nobody can see.
_Trimmed = AfterValidator(lambda text: text.rstrip())
SourceUri = Annotated[
    str, Field(max_length=_LONGEST_URI, pattern=rf"^({_SCHEMES})://.+$"), _Trimmed
]
_HIDDEN_QUERY = re.compile(r"https://[^?]*\?hidden-[0-9a-f]{12}")


def has_hidden_query(uri: str) -> bool:
    return _HIDDEN_QUERY.fullmatch(uri) is not None


def hide_query(uri: str) -> str:
    """Replaces an https:// query by a digest. It may hold a signature, or choose the file."""
    start, _, query = uri.partition("?")
    if not (uri.startswith("https://") and query) or has_hidden_query(uri):
        return uri
    mark = f"?hidden-{hashlib.sha256(uri.encode()).hexdigest()[:12]}"
    return start[: _LONGEST_URI - len(mark)] + mark


RecordedUri = Annotated[str, AfterValidator(hide_query)]


class Source(Model):
    uri: SourceUri
    """The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
    `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`, `pvc://claim/path`
    or `oci://registry/repo[:tag|@digest]`. A branch, tag or prefix is resolved once and pinned in
    status. Trailing spaces are ignored."""
    digest: Digest | None = None
    """The digest that the files must have, as status and `triton-lora inspect` show it."""

    def recorded(self) -> Self:
        return self if (uri := hide_query(self.uri)) == self.uri else self.replace(uri=uri)

    @property
    def is_versioned(self) -> bool:
        """Whether the scheme can pin files permanently, by a commit or a manifest's digest."""
        return self.uri.startswith(("hf://", "oci://"))

    def at(self, resolved: str) -> Self:
        return self.replace(uri=resolved) if self.is_versioned else self


class SourceAccess(Model):
    secret_ref: SecretRef | None = None
    """A Secret with credentials. For hf://, the key `HF_TOKEN` or `token`. For s3://,
    `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`. For https://
    and oci://, `token`, or `username` and `password`. Without it, s3:// uses the credentials of the
    pool's store, and the other schemes are anonymous."""
    endpoint: Endpoint | None = None
    """The S3 or Hugging Face server. The default is the store's S3 server, or the public Hub."""
    region: Region | None = None
    """The S3 region. The default is the store's."""


class BaseSource(Source, SourceAccess):
    pass


class AllowedSource(SourceAccess):
    prefix: Annotated[str, Field(max_length=1024, pattern=rf"^({_SCHEMES})://.*$"), _Trimmed]
    """Addresses at or below this one are allowed. It matches whole path segments: `s3://a/b` allows
    `s3://a/b/c` and not `s3://a/bc`."""
