import os

import pytest

from tests.sources.samples import (
    ADAPTER,
    ADAPTER_DIGEST,
    WEIGHTS,
    fails,
    prefixes,
    read,
    under,
    write,
)
from triton_lora.errors import Outage
from triton_lora.sources import local_copy
from triton_lora.sources.folders import Folder

TEAM = prefixes("pvc://claim/team")


@pytest.fixture
def volume(tmp_path):
    write(tmp_path / "outside", ADAPTER)
    return write(tmp_path / "volume", under("team/v1", ADAPTER) | under("rival", ADAPTER))


def test_a_folder_is_copied_and_the_volume_left_as_it_was(get, volume):
    before = read(volume)
    fetched = get("pvc://claim/team/v1", volume=volume, allowed=TEAM)
    assert (fetched.digest, fetched.resolved) == (ADAPTER_DIGEST, "pvc://claim/team/v1")
    assert read(volume) == before


def test_links_within_the_allowed_path_are_followed(get, volume):
    (volume / "team/latest").symlink_to("v1")
    (volume / "team/v1/loop").symlink_to(".")
    (volume / "team/v1/logs").symlink_to("../../rival")
    (volume / "team/v1/broken").symlink_to("broken")
    assert get("pvc://claim/team/latest", volume=volume, allowed=TEAM).digest == ADAPTER_DIGEST


@pytest.mark.parametrize(("target", "allowed"), [("volume/rival", TEAM), ("outside", None)])
@pytest.mark.parametrize("name", ["", "adapter_model.safetensors"], ids=["folder", "file"])
def test_a_link_cannot_lead_out(get, volume, target, allowed, name):
    link = volume / "team/v2" / name
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(volume.parent / target / name)
    with fails("SourceNotAllowed", "link that leads outside"):
        get("pvc://claim/team/v2", volume=volume, allowed=allowed)


def test_a_link_that_is_swapped_in_after_the_check_cannot_lead_out(get, volume, monkeypatch):
    really_open = Folder._open

    def swap_then_open(self, name):
        (volume / "team/v1" / name).unlink()
        (volume / "team/v1" / name).symlink_to(volume / "rival" / name)
        return really_open(self, name)

    monkeypatch.setattr(Folder, "_open", swap_then_open)
    with fails("SourceNotAllowed"):
        get("pvc://claim/team/v1", volume=volume, allowed=TEAM)


def test_a_file_that_is_written_meanwhile_is_noticed(get, volume, monkeypatch):
    really_open = Folder._open

    def write_then_open(self, name):
        write(volume / "team/v1", {name: b"half"})
        return really_open(self, name)

    monkeypatch.setattr(Folder, "_open", write_then_open)
    with fails("SourceChanged", error=Outage):
        get("pvc://claim/team/v1", volume=volume)


def test_a_named_file_brings_its_config_only_where_that_is_allowed(get, volume):
    uri = "pvc://claim/team/v1/adapter_model.safetensors"
    assert get(uri, volume=volume, allowed=TEAM).digest == ADAPTER_DIGEST
    alone = get(uri, volume=volume, allowed=prefixes(uri))
    assert read(alone.path) == {"adapter_model.safetensors": WEIGHTS}


def test_a_pipe_does_not_hang_the_job(get, volume):
    os.mkfifo(volume / "team/v1/vocab.txt")
    with fails("CorruptSource", "not a regular file"):
        get("pvc://claim/team/v1", volume=volume)


def test_a_missing_path_is_named_by_its_address(get, volume):
    with fails("SourceNotFound", "pvc://claim/team/v9"):
        get("pvc://claim/team/v9", volume=volume)


def test_the_command_line_has_no_claims():
    with fails("InvalidSource", "only in a cluster"), local_copy("pvc://claim/a", kind="adapter"):
        pass
