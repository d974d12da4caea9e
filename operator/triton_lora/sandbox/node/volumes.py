"""The folders that stand in for a pod's volumes."""

import asyncio
import base64
from contextlib import suppress
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.kube.client import CONFIG_MAPS, SECRETS, ApiError, Kind, Kube

_CLAIMS = Kind("v1", "persistentvolumeclaims")
_VOLUMES = Kind("v1", "persistentvolumes")
_REFRESH_SECONDS = 2.0


async def read_data(
    kube: Kube, namespace: str, name: str, secret: bool, optional: bool
) -> dict[str, bytes]:
    """Returns the data of a Secret or a ConfigMap."""
    kind = SECRETS if secret else CONFIG_MAPS
    found = await kube.get(kind, namespace, name)
    if found is None and not optional:
        raise Refusal("CreateContainerConfigError", f'{kind.plural[:-1]} "{name}" not found')
    data, binary = ((found or {}).get(each, {}) for each in ("data", "binaryData"))
    files = {key: base64.b64decode(v) if secret else v.encode() for key, v in data.items()}
    return files | {key: base64.b64decode(value) for key, value in binary.items()}


class Volumes:
    def __init__(self, kube: Kube, pod: Json, folder: Path) -> None:
        self._kube = kube
        self._namespace: str = pod["metadata"]["namespace"]
        self._volumes: list[Json] = pod["spec"].get("volumes", [])
        self._folder = folder

    async def mounts(self, container: Json) -> dict[str, Path]:
        """Returns the local folder of each mount, by its path in the container."""
        sources = {each["name"]: await self._source(each) for each in self._volumes}
        return {
            each["mountPath"]: source / each.get("subPath", "")
            for each in container.get("volumeMounts", [])
            if (source := sources[each["name"]])
        }

    async def follow(self) -> None:
        """Keeps the files of Secrets and ConfigMaps up to date."""
        followed = [each for each in self._volumes if "secret" in each or "configMap" in each]
        while followed:
            await asyncio.sleep(_REFRESH_SECONDS)
            for volume in followed:
                with suppress(Refusal, ApiError):
                    await self._source(volume)

    async def _source(self, volume: Json) -> Path | None:
        spec, own = volume, Path(self._folder, volume["name"])
        if reference := volume.get("persistentVolumeClaim"):
            claim = await self._kube.get(_CLAIMS, self._namespace, reference["claimName"])
            bound = claim and await self._kube.get(_VOLUMES, None, claim["spec"]["volumeName"])
            spec = bound["spec"] if bound else {}
        if "hostPath" in spec:
            return Path(spec["hostPath"]["path"])
        if volume["name"].startswith("kube-api-access-"):
            return None
        if not spec.keys() & {"emptyDir", "secret", "configMap"}:
            message = "The sandbox has hostPath, emptyDir, secret and configMap volumes only."
            raise Refusal("CreateContainerError", message)
        own.mkdir(exist_ok=True)
        if source := spec.get("secret") or spec.get("configMap"):
            name, optional = source.get("secretName") or source["name"], source.get("optional")
            data = await read_data(self._kube, self._namespace, name, "secret" in spec, optional)
            if items := source.get("items"):
                data = {each["path"]: data[each["key"]] for each in items if each["key"] in data}
            _write(own, data)
        return own


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for path in [each for each in folder.rglob("*") if each.is_file()]:
        if path.relative_to(folder).as_posix() not in files:
            path.unlink()
    for name, content in files.items():
        path, new = folder / name, folder / "..new"
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            new.write_bytes(content)
            new.replace(path)
