"""Where things lie in the store, relative to Triton's model repository.

Triton downloads a model's whole folder and reloads it when any file there changes. So a model's
folder holds the model alone, and all else lies in one folder that no model can be named like.
"""

from triton_lora.artifacts.manifests import BundleKind

PRIVATE = ".triton-lora"
FORMAT_KEY = f"{PRIVATE}/format.json"


def manifest_key(kind: BundleKind, identity: str) -> str:
    return f"{_bundle_folder(kind, identity)}/manifest.json"


def upload_folder(kind: BundleKind, identity: str, upload: str) -> str:
    return f"{_bundle_folder(kind, identity)}/{upload}"


def publication_key(model: str) -> str:
    return f"{PRIVATE}/models/{model}.json"


def timing_cache_key(identity: str) -> str:
    return f"{PRIVATE}/timing/{identity}"


def log_key(job: str, attempt: str) -> str:
    return f"{PRIVATE}/logs/{job}/{attempt}.log"


def log_uri(store: str, job: str) -> str:
    """The folder with one log for each try."""
    return f"{store.rstrip('/')}/{PRIVATE}/logs/{job}/"


def config_key(model: str) -> str:
    return f"{model}/config.pbtxt"


def model_file_key(model: str, name: str) -> str:
    return f"{model}/1/{name}"


def _bundle_folder(kind: BundleKind, identity: str) -> str:
    return f"{PRIVATE}/{kind}/{identity.removeprefix('sha256:')}"
