import pytest

from tests.sources.samples import (
    ADAPTER,
    ADAPTER_DIGEST,
    CLUTTER,
    PICKLE,
    WEIGHTS,
    fails,
    read,
    tarred,
    under,
    write,
    zipped,
)
from triton_lora.sources import Access, fetch, local_copy
from triton_lora.sources.digest import digest_folder

SAME_ADAPTER = {
    "plain": (ADAPTER, ""),
    "cluttered": (ADAPTER | CLUTTER, ""),
    "weights named": (ADAPTER | CLUTTER, "adapter_model.safetensors"),
    "pickled too": (ADAPTER | {"adapter_model.bin": PICKLE}, ""),
    "zip": ({"a.zip": zipped(ADAPTER | CLUTTER)}, "a.zip"),
    "zip of a folder": ({"a.zip": zipped(under("top", ADAPTER) | CLUTTER)}, "a.zip"),
    "zip from Windows": ({"a": zipped({f"top\\{n}": d for n, d in ADAPTER.items()})}, "a"),
    "zip named as weights": ({"a.bin": zipped(ADAPTER)}, "a.bin"),
    "tar.gz": ({"a.tar.gz": tarred(under(".", ADAPTER | CLUTTER))}, "a.tar.gz"),
    "tar of a deep folder": ({"a": tarred(under("a/b", ADAPTER), mode="w")}, "a"),
}


@pytest.mark.parametrize(("files", "path"), SAME_ADAPTER.values(), ids=SAME_ADAPTER)
def test_the_same_adapter_has_the_same_digest_however_it_is_kept(get, tmp_path, files, path):
    source = write(tmp_path / "source", files) / path
    fetched = get(source, digest=ADAPTER_DIGEST)
    assert read(fetched.path) == ADAPTER
    assert fetched.digest == digest_folder(fetched.path) == ADAPTER_DIGEST
    with local_copy(str(source), kind="adapter") as local:
        assert local.digest == ADAPTER_DIGEST
    assert read(tmp_path / "source") == files


@pytest.mark.parametrize(
    ("data", "stable"),
    [
        (WEIGHTS, "adapter_model.safetensors"),
        (PICKLE, "adapter_model.bin"),
        (zipped({"lora/data.pkl": PICKLE, "lora/data/0": b""}), "adapter_model.bin"),
        (b"\x1f\x8b\0\0\0\0\0\0{", "adapter_model.safetensors"),
    ],
    ids=["safetensors", "old pickle", "torch zip", "header length that looks like gzip"],
)
def test_a_single_file_is_named_by_its_content(get, tmp_path, data, stable):
    for name in ("style.safetensors", "style.ckpt", "no-suffix"):
        assert read(get(write(tmp_path, {name: data}) / name).path) == {stable: data}


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "vocab.txt"])
def test_a_change_to_any_file_that_matters_is_a_mismatch(get, tmp_path, name):
    source = write(tmp_path / "source", ADAPTER | {name: WEIGHTS + b" "})
    with fails("DigestMismatch", f"{get(source).digest}, not {ADAPTER_DIGEST}"):
        get(source, digest=ADAPTER_DIGEST)


def test_files_that_are_already_there_cannot_join_a_source(tmp_path):
    source, into = write(tmp_path / "a", ADAPTER), write(tmp_path / "b", {"vocab.txt": b""})
    with pytest.raises(FileExistsError):
        fetch(str(source), into, kind="adapter", access=Access())
