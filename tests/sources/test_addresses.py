import posixpath
from dataclasses import replace
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.samples import fails
from triton_lora.api.addresses import Address, parse_address, parse_prefix
from triton_lora.api.sources import AllowedSource, Source
from triton_lora.errors import Refusal

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("uri", "address"),
    [
        ("hf://gpt2", Address("hf", "gpt2")),
        ("hf://org/repo@v1/unet/", Address("hf", "org/repo", "unet", "v1")),
        ("hf://org/repo@refs/pr/3/a", Address("hf", "org/repo", "a", "refs/pr/3")),
        ("hf://org/repo@team%2Fnext", Address("hf", "org/repo", "", "team/next")),
        ("s3://bucket/a b/v2/", Address("s3", "bucket", "a b/v2")),
        ("pvc://claim", Address("pvc", "claim")),
        ("pvc://claim/a/b", Address("pvc", "claim", "a/b")),
        ("https://Host.test:443/a?b=c#d", Address("https", "host.test", "a", query="b=c")),
        ("https://[::1]:8443/a%20b", Address("https", "[::1]:8443", "a%20b")),
        ("oci://host.test:5000/a/b", Address("oci", "host.test:5000", "a/b")),
        ("oci://host.test/a:v1", Address("oci", "host.test", "a", "v1")),
        (f"oci://host.test/a:v1@{DIGEST}", Address("oci", "host.test", "a", DIGEST)),
    ],
)
def test_an_address_parses_and_the_resources_take_it(uri, address):
    assert parse_address(Source(uri=uri).uri) == address
    assert AllowedSource(prefix=uri).prefix == uri


@pytest.mark.parametrize(
    "uri",
    [
        "/a/local/path",
        "http://host.test/a",
        "hf://gpt2@%2F/a/b",
        "s3://Bucket/a",
        "s3://bucket/a//b",
        "pvc://claim/../a",
        "https://host.test/a/%2e%2e/b",
        "https://host.test/a/%252e%252e/b",
        "https://host.test/a/..;/b",
        "https://host.test/a%5c..%5cb",
        "https://host.test:0/a",
        "https://good.test@evil.test/a",
        "https://host.test/a\n",
        "oci://host.test",
        "oci://host.test/Upper",
        "oci://host.test/a@sha256:short",
    ],
)
def test_a_malformed_address_is_refused(uri):
    with fails("InvalidSource"):
        parse_address(uri)


@pytest.mark.parametrize(
    "uri",
    [
        "https://me:SECRET@host.test/a",
        "https://me:SECRET/?#@host.test/a",
        "https://SECRET@host.test/a",
        "s3://key:SECRET/x@bucket/a",
        "http://host.test/a?signature=SECRET",
        "https://host.test:x/a?mail=a@b&signature=SECRET",
    ],
)
def test_a_refusal_shows_no_login_and_no_query(uri):
    with fails("InvalidSource") as caught:
        parse_address(uri)
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize(
    ("uri", "prefix", "within"),
    [
        ("s3://bucket/v2/a", "s3://bucket/v2", True),
        ("s3://bucket/v20", "s3://bucket/v2", False),
        ("pvc://bucket/v2", "s3://bucket/v2", False),
        ("hf://org/repo@v1", "hf://org", True),
        ("hf://org/repo", "hf://org/repo@v1", False),
        ("https://host.test/a?b", "https://", True),
        ("https://host.test.evil.test/a", "https://host.test", False),
        ("https://host.test:8443/a", "https://host.test", False),
        ("oci://host.test/team/a:v1", "oci://host.test", True),
        ("oci://host.test/team2/a:v1", "oci://host.test/team/", False),
    ],
)
def test_prefixes_match_whole_segments(uri, prefix, within):
    assert parse_address(uri).is_within(parse_prefix(prefix)) is within


@pytest.mark.parametrize("prefix", ["", "https", "ftp://", "https://host.test/a?team=1"])
def test_a_prefix_that_would_allow_more_than_it_says_is_refused(prefix):
    with fails("InvalidSource"):
        parse_prefix(prefix)


@pytest.mark.parametrize("revision", ["refs%2F", "%72efs"])
@pytest.mark.parametrize("path", ["pr/1", "pr/1/a"])
def test_a_branch_and_a_folder_do_not_print_as_a_pull_request(revision, path):
    address = parse_address(f"hf://org/repo@{revision}/{path}")
    assert parse_address(str(address)) == address == Address("hf", "org/repo", path, "refs")


STARTS = ["hf://org/repo", "s3://bucket", "https://host.test", "pvc://claim", "oci://host.test/a"]
PIECES = ["/", "/", "/a", "b", ".", "..", "%2e", "%2F", "%25", "@", ":", "?", "#", ";", "1", "\\"]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(PIECES) | st.text(max_size=1), max_size=6))
def test_whatever_parses_stays_below_its_root_and_prints_as_itself(start, pieces):
    try:
        address = parse_address(start + "".join(pieces))
    except Refusal:
        return
    decoded = posixpath.join("/root", unquote(address.path)).removesuffix("/")
    assert posixpath.normpath(decoded) == decoded
    assert decoded.startswith("/root")
    assert parse_address(str(address)) == replace(address, query="")
