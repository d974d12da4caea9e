"""The keys of the store, relative to Triton's model repository.

Triton downloads a model's whole folder and reloads it when any file there changes. So a model's
folder holds the model alone, and all else is in one folder whose name no model can have.
"""

from triton_lora.identity.manifests import BundleKind

PRIVATE = ".triton-lora"
FORMAT_KEY = f"{PRIVATE}/format.json"
OWNERS = f"{PRIVATE}/owners/"
RETAINED = f"{PRIVATE}/retained/"
SERVED = f"{PRIVATE}/served/"
HISTORIES = f"{PRIVATE}/histories/"
PROBES_FILE = "probes.safetensors"


def manifest_key(kind: BundleKind, identity: str) -> str:
    return f"{_bundle_folder(kind, identity)}/manifest.json"


def upload_folder(kind: BundleKind, identity: str, upload: str) -> str:
    return f"{_bundle_folder(kind, identity)}/{upload}"


def upload_of(key: str) -> str:
    """Returns the folder of the upload that holds a bundle's file, with a slash at the end."""
    return "/".join(key.split("/")[:4]) + "/"


def manifest_of(key: str) -> str:
    """Returns the key of the manifest of the bundle that holds a file."""
    return "/".join([*key.split("/")[:3], "manifest.json"])


def is_source(key: str) -> bool:
    """Returns whether a bundle's file came from a user, so that no build can make it again."""
    return key.split("/")[1] not in ("artifacts", "exports")


def publication_key(model: str) -> str:
    return f"{PRIVATE}/models/{model}.json"


def copy_key(model: str) -> str:
    return f"{PRIVATE}/copies/{model}.json"


def owner_key(installation: str, namespace: str) -> str:
    return f"{owners_folder(installation)}{namespace}.json"


def owners_folder(installation: str) -> str:
    return f"{OWNERS}{installation}/"


def retention_key(namespace: str, adapter: str, uid: str) -> str:
    return f"{retention_folder(namespace, adapter)}{uid}.json"


def retention_folder(namespace: str, adapter: str) -> str:
    return f"{RETAINED}{namespace}/{adapter}/"


def record_key(installation: str, namespace: str) -> str:
    return f"{SERVED}{installation}/{namespace}.jsonl"


def history_key(installation: str, namespace: str, plural: str, name: str) -> str:
    return f"{HISTORIES}{installation}/{namespace}/{plural}/{name}.json"


def marks_key(installation: str) -> str:
    return f"{PRIVATE}/unused/{installation}.json"


def timing_cache_key(identity: str) -> str:
    return f"{PRIVATE}/timing/{identity}"


def log_key(job: str, attempt: str) -> str:
    return f"{PRIVATE}/logs/{job}/{attempt}.log"


def log_uri(store: str, job: str) -> str:
    """Returns the folder that has one log for each attempt."""
    return f"{store.rstrip('/')}/{PRIVATE}/logs/{job}/"


def config_key(model: str) -> str:
    return f"{model}/config.pbtxt"


def model_file_key(model: str, name: str) -> str:
    return f"{model}/1/{name}"


def _bundle_folder(kind: BundleKind, identity: str) -> str:
    return f"{PRIVATE}/{kind}/{identity.removeprefix('sha256:')}"


def job_of_log(uri: str) -> str:
    """Returns the name of the Job, after which its log's folder is named."""
    return uri.rstrip("/").rpartition("/")[2]
