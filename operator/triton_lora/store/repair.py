"""Checks stored files against their manifest, and repairs them. Every function blocks."""

from collections.abc import Mapping

from triton_lora.identity import layout
from triton_lora.identity.manifests import Artifact, Bundle, StoredFile
from triton_lora.store.model_store import ModelStore, in_parallel


def damaged_copies(store: ModelStore, model: str, artifact: Artifact, thorough: bool) -> list[str]:
    """Returns the damaged files in a model's folder: by size, and if `thorough` by digest too."""
    sizes = {each.key: each.size for each in store.objects(f"{model}/")}

    def is_damaged(name: str) -> bool:
        file, key = artifact.files[name], layout.model_file_key(model, name)
        if sizes.get(key) != file.size:
            return True
        return thorough and store.sha256(key) != file.sha256

    verdicts = zip(artifact.files, in_parallel(is_damaged, artifact.files), strict=True)
    return [name for name, damaged in verdicts if damaged]


def damaged_files(store: ModelStore, files: list[StoredFile]) -> list[StoredFile]:
    digests = in_parallel(store.sha256, (file.key for file in files))
    return [file for file, digest in zip(files, digests, strict=True) if digest != file.sha256]


def restore(store: ModelStore, model: str, files: Mapping[str, StoredFile]) -> None:
    for name, file in files.items():
        store.copy(file.key, layout.model_file_key(model, name))


def restore_config(store: ModelStore, model: str, config: str) -> bool:
    """Rewrites a model's config.pbtxt if it differs. Returns whether it did."""
    key = layout.config_key(model)
    if store.read_bytes(key) == config.encode():
        return False
    store.write_bytes(key, config.encode())
    return True


def count_uploads(store: ModelStore, key: str) -> int:
    beside = store.objects(layout.manifest_key("artifacts", key).rpartition("/")[0] + "/")
    return sum(each.key.endswith(f"/{layout.PROBES_FILE}") for each in beside)


def give_up(store: ModelStore, artifact: Artifact, damaged: list[StoredFile]) -> None:
    """Removes the manifests that list the damaged files, so that they are built again."""
    own = layout.upload_of(artifact.probes.key)
    # The export's manifest goes first: a build that still found it would be refused.
    for upload in (*{layout.upload_of(file.key) for file in damaged} - {own}, own):
        manifest, name = layout.manifest_of(upload), upload.split("/")[-2]
        # Another adapter's repair may have come first.
        if (bundle := store.read(manifest, Bundle)) and bundle.upload == name:
            store.delete([manifest])
