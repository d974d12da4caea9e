"""Finds the cluster and the credentials that kubectl would use."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import yaml
from kubernetes.aio import client, config
from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from triton_lora.errors import Refusal
from triton_lora.kube.client import Kube

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The loader indexes into whatever the file holds.
_MALFORMED = (config.ConfigException, OSError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Login:
    kube: Kube
    server: str
    namespace: str
    """The context's default namespace."""


async def log_in(kubeconfig: Path | None, context: str | None) -> Login:
    configuration = client.Configuration()
    files = _files(kubeconfig)
    try:
        if files:
            namespace = await _load(files, context, configuration)
        elif "KUBERNETES_SERVICE_HOST" in os.environ and not context:
            config.load_incluster_config(client_configuration=configuration)
            namespace = _POD_NAMESPACE.read_text().strip()
        else:
            raise Refusal(
                "NoKubeconfig",
                f"There is no kubeconfig at {os.environ.get('KUBECONFIG') or '~/.kube/config'}: "
                "set KUBECONFIG, or pass --kubeconfig.",
            )
        configuration.proxy = configuration.proxy or _proxy_for(configuration.host)
        # The environment would also bring in ~/.netrc, which clashes with a token.
        configuration.client_session_kwargs = {"trust_env": False}
        # Python 3.13 refuses the certificates of older clusters, which kubectl accepts.
        configuration.disable_strict_ssl_verification = True
        return Login(Kube(client.ApiClient(configuration)), configuration.host, namespace)
    except _MALFORMED as error:
        raise _unusable(", ".join(map(str, files)) or "this pod", str(error)) from error


def context_names(kubeconfig: Path | None) -> list[str]:
    try:
        return _context_names(filter(None, map(_read, _files(kubeconfig))))
    except _MALFORMED as error:
        raise _unusable(str(kubeconfig), str(error)) from error


def _context_names(contents: Iterable[Any]) -> list[str]:
    return [each["name"] for file in contents for each in file.get("contexts") or ()]


def _files(kubeconfig: Path | None) -> list[Path]:
    if kubeconfig:
        if not kubeconfig.expanduser().exists():
            raise Refusal("NoKubeconfig", f"{kubeconfig} does not exist: correct --kubeconfig.")
        return [kubeconfig.expanduser()]
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return [path for each in listed if each and (path := Path(each).expanduser()).exists()]


async def _load(files: list[Path], context: str | None, configuration: Any) -> str:
    contents = {str(file): content for file in files if (content := _read(file))}
    names = _context_names(contents.values())
    # kubectl takes the first file's current context. The library would take the last one's.
    currents = (file.get("current-context") for file in contents.values())
    context = context or next(filter(None, currents), None)
    if context not in names:
        problem = f"has no context {context!r}" if context else "names no current context"
        choice = f"pass --context with one of {', '.join(names)}" if names else "add one"
        raise Refusal("UnknownContext", f"The kubeconfig {problem}: {choice}.")
    loader = KubeConfigLoader(
        KubeConfigMerger(os.pathsep.join(contents)).config,
        active_context=context,
        config_base_path=None,
    )
    with _logged_errors_raised():
        await loader.load_and_set(configuration)
    if hasattr(loader, "exec_plugin_expiry"):
        # A watch outlasts a cloud's token. The loader runs the plugin again once that expires.
        configuration.refresh_api_key_hook = loader.load_and_set
    return str(loader.current_context["context"].get("namespace") or "default")


def _read(file: Path) -> Any:
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        where = f" (line {mark.line + 1})" if mark else ""
        raise _unusable(str(file), f"it is not YAML{where}") from error
    if content and not isinstance(content, dict):
        raise _unusable(str(file), "it is not a kubeconfig")
    return content


@contextmanager
def _logged_errors_raised() -> Iterator[None]:
    """Raises a credential plugin's failure, which the loader only logs before it goes on."""
    logger, handler = logging.getLogger(KubeConfigLoader.__module__), BufferingHandler(100)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    if handler.buffer:
        raise Refusal(
            "Unauthorized",
            f"The kubeconfig's credential plugin failed ({handler.buffer[0].getMessage()}): "
            "install it, or log in again.",
        )


def _proxy_for(server: str) -> str | None:
    url = urlsplit(server)
    host = url.hostname or ""
    if host in ("localhost", "::1") or host.startswith("127.") or proxy_bypass(url.netloc):
        return None
    return getproxies_environment().get(url.scheme)


def _unusable(place: str, cause: str) -> Refusal:
    return Refusal(
        "InvalidKubeconfig",
        f"The credentials of {place} cannot be used: {cause.rstrip('.')}. "
        "`kubectl config view` shows what kubectl reads.",
    )
