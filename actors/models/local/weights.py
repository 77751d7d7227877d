"""Finds a model's files, downloading them if need be."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from callboard.contracts.errors import CallboardError

REPORT_SECONDS = 5
_WANTED: dict[str, Any] = {
    "allow_patterns": ["*.json", "*.jinja", "model*.safetensors"],
    "ignore_patterns": ["*/*"],
}


def missing_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    shards = {"model.safetensors"}
    if index.exists():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", *sorted(shards)]
    return [name for name in needed if not (folder / name).exists()]


def fetch_weights(source: str, report: Callable[[str], None]) -> Path:
    """The model's folder. A model that is already here needs no network."""
    folder = Path(source)
    if not folder.is_absolute():
        folder = _cached(source) or _download(source, report)
    if missing := missing_files(folder):
        raise CallboardError(
            "model_unsupported",
            f"The local model {source} has no {', '.join(missing)}. "
            "Choose a chat model in the safetensors format.",
        )
    return folder


def _cached(name: str) -> Path | None:
    with suppress(LocalEntryNotFoundError):
        folder = Path(snapshot_download(name, local_files_only=True, **_WANTED))
        return None if missing_files(folder) else folder
    return None


def _download(name: str, report: Callable[[str], None]) -> Path:
    try:
        files = snapshot_download(name, dry_run=True, **_WANTED)
        megabytes = sum(file.file_size or 0 for file in files if file.will_download) / 1e6
        report(f"Downloading {name} ({megabytes:,.0f} MB) into the Hugging Face cache")
        # The weights are fetched last, so their presence shows that the download is complete.
        for file in sorted(files, key=lambda file: file.filename.endswith(".safetensors")):
            hf_hub_download(name, file.filename, tqdm_class=_progress(file.filename, report))
        return Path(snapshot_download(name, **_WANTED))
    except RepositoryNotFoundError as error:
        raise CallboardError(
            "model_not_found",
            f"{name} is neither a folder nor a model that you may read on Hugging Face. "
            "Check the spelling. For a gated or private model, set HF_TOKEN.",
        ) from error
    except Exception as error:  # The hub's client raises several libraries' exceptions.
        raise CallboardError(
            "model_unavailable",
            f"Cannot download {name} from Hugging Face: {error}\n"
            "Check the name, the network and the free disk space, or name a folder with the model.",
        ) from error


def _progress(filename: str, report: Callable[[str], None]) -> type[Any]:
    class Lines(tqdm):
        """Reports progress as periodic whole lines, which suit a log as well as a terminal."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self._reported = time.monotonic()
            super().__init__(*args, **options | {"disable": False})  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            if self.total and time.monotonic() - self._reported >= REPORT_SECONDS:
                self._reported = time.monotonic()
                report(f"  {filename}: {self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB")

    return Lines
