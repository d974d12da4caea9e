"""Where files come from, and with whose credentials."""

from typing import Annotated

from pydantic import Field

from triton_lora.api.model import Model, SecretRef

Endpoint = Annotated[str, Field(max_length=253, pattern=r"^https?://[-A-Za-z0-9._:\[\]]+/?$")]
Region = Annotated[str, Field(max_length=63, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$")]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
SourceUri = Annotated[str, Field(max_length=1024, pattern=r"^(hf|s3)://.+$")]


class Source(Model):
    uri: SourceUri
    """`hf://org/repo[@revision][/path]` or `s3://bucket/path`. A branch or prefix is resolved once
    and pinned in status."""
    digest: Digest | None = None
    """The digest that the files must have, as status and `triton-lora inspect` show it."""


class SourceAccess(Model):
    secret_ref: SecretRef | None = None
    """Credentials: the key `HF_TOKEN`, or `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Without
    it, hf:// is read anonymously and s3:// as the pool's store is."""
    endpoint: Endpoint | None = None
    """The S3 or Hugging Face server, where it is not the store's or the public one."""
    region: Region | None = None
    """The S3 region, where it is not the store's."""


class BaseSource(Source, SourceAccess):
    pass


class AllowedSource(SourceAccess):
    prefix: Annotated[str, Field(max_length=1024, pattern=r"^(hf|s3)://.*$")]
    """Addresses at or below this one are allowed. It matches whole path segments: `s3://a/b` allows
    `s3://a/b/c` and not `s3://a/bc`."""
