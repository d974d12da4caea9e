"""GET over TLS. We follow redirects ourselves, to check each address before requesting it."""

import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from triton_lora.api.addresses import Address, parse_address
from triton_lora.errors import Outage, Refusal
from triton_lora.sources.origin import Access, plain_token

_MAX_REDIRECTS = 8
_TIMEOUT = urllib3.Timeout(connect=10, read=60)
_CAUSES = {
    exceptions.NameResolutionError: "its name does not resolve",
    exceptions.NewConnectionError: "it takes no connection",
    exceptions.TimeoutError: "it does not answer in time",
    exceptions.ProxyError: "the proxy does not let us through",
    exceptions.SSLError: "it does not speak TLS",
}


def basic_authorization(access: Access) -> str | None:
    if access.username is None and access.password is None:
        return None
    login = f"{access.username or ''}:{access.password or ''}"
    return urllib3.make_headers(basic_auth=login, basic_auth_encoding="utf-8")["authorization"]


def bearer_authorization(token: str | None) -> str | None:
    token = plain_token(token)
    return token and f"Bearer {token}"


@contextmanager
def get(
    url: str,
    place: str,
    *,
    may_follow: Callable[[Address], bool],
    authorization: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Iterator[BaseHTTPResponse]:
    """Yields the first response that is not a redirect, whatever its status."""
    host = parse_address(url).root
    for _ in range(_MAX_REDIRECTS + 1):
        sent = {"User-Agent": "triton-lora", **(headers or {})}
        if authorization:
            sent["Authorization"] = authorization
        with _translated(place, host), _pool(host) as pool:
            response = pool.request(
                "GET", url, headers=sent, redirect=False, retries=False, preload_content=False
            )
            with response:
                if not (location := response.get_redirect_location()):
                    response.url = url  # urllib3 keeps only the path.
                    yield response
                    return
        url, target = _next_hop(url, location, place, may_follow)
        if target.root != host:
            authorization, host = None, target.root
    raise Refusal(
        "SourceNotFound",
        f"{place} redirects more than {_MAX_REDIRECTS} times: give the file's direct address.",
    )


def require_success(response: BaseHTTPResponse, place: str) -> None:
    status = response.status
    if status in (401, 403):
        raise Refusal(
            "SourceDenied",
            f"Access to {place} is denied (HTTP {status}): give credentials that may read it.",
        )
    if status in (408, 425, 429) or status >= 500:
        raise Outage("SourceUnreachable", f"The server of {place} answers HTTP {status}.")
    if status != 200:
        raise Refusal("SourceNotFound", f"There is no {place} (HTTP {status}): check the address.")


def _next_hop(
    url: str, location: str, place: str, may_follow: Callable[[Address], bool]
) -> tuple[str, Address]:
    try:
        url = urljoin(url, location)
        target = _place_of(url)
    except (Refusal, ValueError):
        target = None
    if target is None or target.scheme != "https":
        raise Refusal(
            "SourceNotAllowed",
            f"{place} redirects to something other than a plain https:// address: "
            "give the file's direct address.",
        )
    if not may_follow(target):
        raise Refusal(
            "SourceNotAllowed",
            f"{place} redirects to {target}, which is outside the allowed prefixes: "
            "add that address to allowedSources, or keep the file elsewhere.",
        )
    return url, target


def _place_of(url: str) -> Address:
    """Parses a redirect. A path with an empty segment, as in Azure's, counts as its whole host.

    Servers differ on what such a path means, so it cannot be matched to a narrower prefix.
    """
    parts = urlsplit(url)
    if "//" not in parts.path:
        return parse_address(url)
    plain = parts._replace(path=re.sub("/+", "/", parts.path)).geturl()
    return replace(parse_address(plain), path="")


def _pool(host: str) -> urllib3.PoolManager:
    proxy = getproxies().get("https")
    if not proxy or proxy_bypass(host):
        return urllib3.PoolManager(timeout=_TIMEOUT)
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=url.auth and unquote(url.auth))
    return urllib3.ProxyManager(url.url, proxy_headers=login, timeout=_TIMEOUT)


@contextmanager
def _translated(place: str, host: str) -> Iterator[None]:
    try:
        yield
    except exceptions.HTTPError as error:
        cause = error.args[0] if error.args else None
        if isinstance(cause, ssl.SSLCertVerificationError):
            message = (
                f"Cannot read {place}, because the certificate of {host} is not trusted "
                f"({cause.verify_message}): renew it, or name its authority in SSL_CERT_FILE."
            )
        else:
            causes = (text for kind, text in _CAUSES.items() if isinstance(error, kind))
            message = f"Cannot read {place} from {host}: {next(causes, 'the answer broke off')}."
        # Neither quoted nor chained: urllib3's messages can hold the URL with its query.
        raise Outage("SourceUnreachable", message) from None
