"""Fetches from the Hugging Face hub what a model needs, and nothing else, into the hub's cache.

That library locks each file that it downloads, so ranks may ask for the same one at once.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from allreduce.errors import ModelError
from allreduce.models.extras import require
from allreduce.models.files.folder import CONFIG, INDEX, WEIGHTS, weight_files
from allreduce.models.files.folder_config import read_config
from allreduce.models.files.gguf_file import shard_paths

_ERRORS = "huggingface_hub.errors"
_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)((/\w[^/]*)+\.gguf)?")
_SMALL_FILES = [
    INDEX,
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def could_have(name: str) -> bool:
    match = _NAME.fullmatch(name)
    return bool(match and not match["repository"].endswith((".gguf", ".safetensors", ".json")))


def download(name: str) -> Path:
    """Return the folder or the GGUF file in the cache."""
    owner, model, *file = name.split("/")
    if not file:
        return _download_folder(name)
    shards = [_fetch(f"{owner}/{model}", str(shard)) for shard in shard_paths(Path(*file))]
    return shards[0]


def _download_folder(repository: str) -> Path:
    config = _fetch(repository, CONFIG)
    read_config(config)  # Refuses a model that cannot run, before gigabytes are fetched.
    folder, commit = config.parent, config.parent.name
    _fetch_small_files(repository, commit)
    try:
        _fetch(repository, WEIGHTS, commit)
    except ModelError as error:
        is_absent = isinstance(error.__cause__, require(_ERRORS).EntryNotFoundError)
        if not is_absent or not (folder / INDEX).exists():
            raise
        for shard in weight_files(folder):
            _fetch(repository, shard, commit)
    return folder


def _fetch(repository: str, file: str, commit: str | None = None) -> Path:
    hub = require("huggingface_hub")
    with _in_one_line(repository, file):
        return Path(hub.hf_hub_download(repository, file, revision=commit))


def _fetch_small_files(repository: str, commit: str) -> None:
    """Fetch those that the model has."""
    hub = require("huggingface_hub")

    class Hidden(require("tqdm").tqdm):  # type: ignore[misc]
        """A snapshot draws its progress bars even when it has nothing to fetch."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with _in_one_line(repository, "tokenizer"):
        hub.snapshot_download(
            repository, revision=commit, allow_patterns=_SMALL_FILES, tqdm_class=Hidden
        )


@contextlib.contextmanager
def _in_one_line(repository: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library's HTTP clients and its own errors share no base.
        raise ModelError(f"{repository}: {_explain(error, file)}") from error


def _explain(error: Exception, file: str) -> str:
    errors = require(_ERRORS)
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; ask for access on the hub, then set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such file or folder, nor model on the hub; for a private one, set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = _first_line(error.__cause__ or error)
        return (
            f"no such file or folder, its {file} is not in the cache, and the hub failed: {cause}"
        )
    if isinstance(error, errors.EntryNotFoundError):
        return f"the hub has no {file} for it; a model is safetensors, or org/name/file.gguf"
    return f"the download of its {file} failed: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
