import gzip
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.samples import (
    ADAPTER,
    BASE,
    fails,
    read,
    tar_member,
    tarred,
    under,
    write,
    zipped,
)
from triton_lora.errors import Refusal
from triton_lora.sources import Access, fetch

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture
def unpack(get, tmp_path):
    return lambda data, kind="adapter": get(write(tmp_path, {"archive": data}) / "archive", kind)


def test_a_base_can_be_an_archive(unpack):
    assert read(unpack(tarred(under("bert", BASE)), "base").path) == BASE


def test_a_folder_that_holds_one_archive_stands_for_it(get, tmp_path):
    source = write(tmp_path / "source", {"model.tar.gz": tarred(ADAPTER), "README.md": b""})
    assert read(get(source).path) == ADAPTER


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{folder}/out"])
def test_a_name_outside_the_folder_is_refused(unpack, tmp_path, pack, name):
    with fails("UnsafeArchive", "outside its folder"):
        unpack(pack(ADAPTER | {name.format(folder=tmp_path): b""}))
    assert not list(tmp_path.rglob("out"))


@pytest.mark.parametrize("kind", ["SYMTYPE", "LNKTYPE", "CHRTYPE", "BLKTYPE", "FIFOTYPE"])
def test_a_link_or_device_in_a_tar_is_refused(unpack, kind):
    with fails("UnsafeArchive", "'odd', which is a link or a device"):
        unpack(tarred(ADAPTER, tar_member("odd", getattr(tarfile, kind), "adapter_config.json")))


def test_a_link_in_a_zip_is_refused(unpack):
    link = zipfile.ZipInfo("vocab.txt")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with fails("UnsafeArchive", "link"):
        unpack(zipped(ADAPTER | {link: b"adapter_config.json"}))


def header_alone(kind, size):
    """With no content behind it, only a refusal that comes before any reading says "too large"."""
    member = tar_member("a.bin", kind)
    member.size = size
    return gzip.compress(member.tobuf())


def test_a_bomb_is_refused_by_its_header(unpack):
    with fails("SourceTooLarge", "100 times its size"):
        unpack(header_alone(tarfile.REGTYPE, 2**30))


def test_a_zip_bomb_is_refused(unpack):
    with fails("SourceTooLarge", "100 times its size"):
        unpack(zipped({"a.bin": bytes(65 * 2**20)}))


def test_a_huge_extended_header_is_not_read_into_memory(unpack):
    with fails("SourceTooLarge", "headers"):
        unpack(header_alone(tarfile.XHDTYPE, 2**30) + gzip.compress(bytes(17 * 2**20), 1))


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("extra", [{"big": bytes(6000)}, {str(n): b"" for n in range(20)}])
def test_the_limits_hold_for_what_is_inside(unpack, small_limits, pack, extra):
    with fails("SourceTooLarge", "limit"):
        unpack(pack(ADAPTER | extra))


DAMAGED = {
    "cut zip": zipped(ADAPTER)[:-30],
    "cut tar.gz": tarred(ADAPTER)[:-4],
    "tar cut between members": tarred(ADAPTER | {"vocab.txt": b"a"}, mode="w")[:2048],
    "gzip of no tar": gzip.compress(b"weights" * 100),
    "lzma zip": zipped(ADAPTER, zipfile.ZIP_LZMA),
}


@pytest.mark.parametrize("data", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_archive_is_refused(unpack, data):
    with fails("CorruptArchive", "pack it again"):
        unpack(data)


def outcome(data):
    """The files, or None for a refusal. Nothing may appear beside the folder."""
    with tempfile.TemporaryDirectory() as name:
        top = write(Path(name), {"archive": data})
        try:
            fetched = fetch(f"{top}/archive", top / "a/into", kind="adapter", access=Access())
        except Refusal:
            fetched = None
        files = read(top / "a/into")
        assert set(read(top)) == {"archive", *under("a/into", files)}
        return fetched and files


@quick
@given(st.sampled_from([zipped, tarred]), st.data())
def test_a_changed_byte_never_gives_other_contents(pack, data):
    archive = bytearray(pack(ADAPTER))
    # Past the signature, without which it is not an archive but a file for the weights reader.
    archive[data.draw(st.integers(4, len(archive) - 1))] ^= data.draw(st.integers(1, 255))
    assert (outcome(bytes(archive)) or {}).items() <= ADAPTER.items()


PARTS = ["..", ".", "", "a", "\\", "checkpoint-1", "é\n", *ADAPTER]


@quick
@given(
    st.sampled_from([zipped, tarred]),
    st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("/".join), max_size=4),
)
def test_whatever_the_names_only_stable_ones_are_written(pack, names):
    assert set(outcome(pack({name: b"x" for name in names if name})) or {}) <= set(ADAPTER)
