import subprocess
import sys

from tests.sources.samples import ADAPTER, ADAPTER_DIGEST, fails, read, write, zipped
from triton_lora.api.pool import StoreSpec
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.builder.jobs.credentials import source_access
from triton_lora.identity.jobs import Fetch, secret_prefix
from triton_lora.sources import Access, local_copy

SCRIPT = """
import sys
from triton_lora.sources import local_copy
with local_copy(sys.argv[1], kind="adapter") as fetched:
    print(fetched.path, *sys.modules)
"""


def test_a_folder_is_used_in_place_and_loads_no_client(tmp_path):
    command = [sys.executable, "-c", SCRIPT, write(tmp_path, ADAPTER)]
    path, *modules = subprocess.check_output(command, text=True).split()
    assert path == str(tmp_path)
    assert not {"boto3", "huggingface_hub", "urllib3", "ssl", "rich"} & set(modules)


def test_the_digest_is_computed_only_when_asked_for(tmp_path):
    with local_copy(str(tmp_path), kind="adapter") as fetched:
        write(tmp_path, ADAPTER)
        assert fetched.digest == ADAPTER_DIGEST


def test_an_archive_is_unpacked_for_as_long_as_it_is_used(tmp_path):
    write(tmp_path, {"a.zip": zipped(ADAPTER)})
    with local_copy(str(tmp_path / "a.zip"), kind="adapter") as fetched:
        assert read(fetched.path) == ADAPTER
    assert not fetched.path.exists()


def test_a_missing_path_is_named(tmp_path):
    with fails("SourceNotFound", "typo"), local_copy(str(tmp_path / "typo"), kind="base"):
        pass


def test_the_home_of_a_user_who_does_not_exist_is_a_missing_path():
    with fails("SourceNotFound", "~no-such-user"), local_copy("~no-such-user/a", kind="adapter"):
        pass


def test_a_login_from_files_loses_its_line_ends(monkeypatch):
    monkeypatch.setenv(secret_prefix("source") + "username", "\ufeffme\r\n")
    monkeypatch.setenv(secret_prefix("source") + "password", " a b \n")
    fetch = Fetch(source=Source(uri="https://localhost/a.zip"), access=SourceAccess())
    access = source_access(fetch, StoreSpec(uri="s3://models/triton"), "source")
    assert (access.username, access.password) == ("me", " a b ")


def test_an_empty_argument_is_not_the_current_folder():
    with fails("InvalidOptions", "is empty"), local_copy("", kind="adapter"):
        pass


def test_restricted_access_reads_no_local_path(get, tmp_path):
    with fails("InvalidSource"):
        get(write(tmp_path / "source", ADAPTER), allowed=())


def test_progress_goes_to_a_terminal_on_stderr(site, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    site.routes["/a.zip"] = zipped(ADAPTER)
    with local_copy(f"{site.url}/a.zip", kind="adapter"):
        output = capsys.readouterr()
    assert "Fetching the adapter" in output.err
    assert not output.out


def test_credentials_stay_out_of_a_repr():
    assert "SECRET" not in repr(Access(token="SECRET", username="SECRET", password="SECRET"))
