"""hf://: a Hugging Face repository, with every file read from the same commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from triton_lora.api.addresses import Address
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.sources.origin import Origin, Transfer, plain_token
from triton_lora.sources.schemes.hub_limits import within_rate_limit
from triton_lora.sources.selection import neighbours, stands_for_folder

_TIMEOUT_SECONDS = 30


class HubFiles(Origin):
    def __init__(self, address: Address, transfer: Transfer) -> None:
        self._address = address
        self._transfer = transfer
        # None makes the library look for a token in the environment and in its token file.
        token = plain_token(transfer.access.token) or (None if transfer.interactive else False)
        self._api = HfApi(endpoint=transfer.access.endpoint, token=token)
        with self._translated():
            info = within_rate_limit(
                lambda: self._api.model_info(
                    address.root,
                    revision=address.revision,
                    files_metadata=True,
                    timeout=_TIMEOUT_SECONDS,
                )
            )
        # The Hub redirects the old name of a repository that has moved to another owner.
        self._repository = info.id
        moved = info.id.lower() != address.root.lower()
        if moved and not transfer.access.permits(replace(address, root=info.id), address):
            raise Refusal(
                "SourceNotAllowed",
                f"{address} leads to hf://{info.id}, which is outside the allowed prefixes: "
                "add that repository to allowedSources.",
            )
        self._commit = info.sha
        self.pinned = str(replace(address, revision=info.sha))
        self._list({file.rfilename: file.size or 0 for file in info.siblings or []})

    def _list(self, files: dict[str, int]) -> None:
        address, transfer = self._address, self._transfer
        if address.path in files:
            head, slash, self.named = address.path.rpartition("/")
            self._folder = head + slash
            paths = [self._folder + n for n in (self.named, *neighbours(self.named, transfer.kind))]
            if stands_for_folder(self.named, transfer.kind):
                paths = [path for path in files if path.startswith(self._folder)]
            places = (replace(address, path=path) for path in paths if path in files)
            chosen = [place.path for place in places if transfer.access.permits(place, address)]
        else:
            self._folder = address.path and f"{address.path}/"
            chosen = [path for path in files if path.startswith(self._folder)]
        if not chosen:
            raise Refusal("SourceNotFound", f"There are no files at {address}: check the path.")
        transfer.limits.check_files(len(chosen), transfer.place)
        self.sizes = {path.removeprefix(self._folder): files[path] for path in chosen}

    def get(self, name: str) -> Path:
        transfer = self._transfer
        size, reported = self.sizes[name], 0

        def reach(count: int) -> None:
            # The library may report one file on two progress bars, and a cached file on none.
            nonlocal reported
            step = max(min(count, size) - reported, 0)
            reported += step
            transfer.advance(step)

        class Reporter(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                reach(int(self.n))

        with self._translated():
            path = within_rate_limit(
                lambda: hf_hub_download(
                    self._repository,
                    self._folder + name,
                    revision=self._commit,
                    endpoint=self._api.endpoint,
                    token=self._api.token,
                    local_dir=None if transfer.interactive else transfer.new_path(),
                    tqdm_class=Reporter,
                )
            )
        reach(size)
        if not transfer.interactive:
            return Path(path)
        # The caller moves what it gets, and the cache must keep its file.
        link = transfer.new_path()
        link.symlink_to(Path(path).resolve())
        return link

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except TritonLoraError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno and not error.__cause__:
                raise  # Our own disk, not the Hub.
            # Not chained: the library's messages quote signed URLs.
            raise self._classify(error) from None

    def _classify(self, error: BaseException) -> TritonLoraError:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        address = self._address
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.HFValidationError):
            return Refusal("InvalidSource", f"{address} is not a valid repository: check its name.")
        if isinstance(error, errors.GatedRepoError):
            return Refusal(
                "SourceDenied",
                f"{address} is gated: accept its terms, and give a token of that account.",
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return Refusal(
                "SourceNotFound",
                f"hf://{address.root} has no revision {address.revision or 'main'!r}: "
                "name a branch, tag or commit that exists.",
            )
        if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
            return Refusal(
                "SourceNotFound",
                f"{address} does not exist or is private: "
                "check the name, or give a token that may read it.",
            )
        if status in (401, 403):
            return Refusal(
                "SourceDenied",
                f"Access to {address} is denied (HTTP {status}): give a token that may read it.",
            )
        cause = f"HTTP {status}" if status else type(error).__name__
        return Outage(
            "SourceUnreachable", f"Cannot read {address} from {self._api.endpoint} ({cause})."
        )
