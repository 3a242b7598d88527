"""Fetches from the Hugging Face hub what a model needs, and nothing else, into the hub's cache.

That library locks each file that it downloads, so ranks may ask for the same one at once.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from allreduce.models.errors import ModelError
from allreduce.models.extras import require
from allreduce.models.files.folder import CONFIG, INDEX, WEIGHTS, weight_files
from allreduce.models.files.folder_config import read_config
from allreduce.models.files.gguf_file import shard_paths

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>(\w[^/]*/)*[^/]+\.gguf))?")
_SMALL_FILES = [
    INDEX,
    "chat_template.jinja",
    "chat_template.json",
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
    match = _NAME.fullmatch(name)
    assert match
    with _in_one_line(name):
        if match["file"]:
            return _download_gguf(match["repository"], Path(match["file"]))
        return _download_folder(name)


def _download_gguf(repository: str, file: Path) -> Path:
    hub = require("huggingface_hub")
    shards = [hub.hf_hub_download(repository, str(shard)) for shard in shard_paths(file)]
    return Path(shards[0])


def _download_folder(repository: str) -> Path:
    hub = require("huggingface_hub")
    folder = Path(hub.hf_hub_download(repository, CONFIG)).parent
    read_config(folder / CONFIG)  # Refuses a model that cannot run, before gigabytes are fetched.
    commit = folder.name

    class Hidden(require("tqdm").tqdm):  # type: ignore[misc]
        """A snapshot draws its progress bars even when it has nothing to fetch."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    hub.snapshot_download(
        repository, revision=commit, allow_patterns=_SMALL_FILES, tqdm_class=Hidden
    )
    try:
        hub.hf_hub_download(repository, WEIGHTS, revision=commit)
    except hub.errors.EntryNotFoundError:
        if not (folder / INDEX).exists():
            raise
        for shard in weight_files(folder):
            hub.hf_hub_download(repository, shard, revision=commit)
    return folder


@contextlib.contextmanager
def _in_one_line(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The library's HTTP clients and its own errors share no base.
        raise ModelError(f"{name}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    errors = require("huggingface_hub.errors")
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; ask for access on the hub, then set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such file or folder, nor model on the hub; for a private one, set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = _first_line(error.__cause__ or error)
        return f"no such file or folder, and not in the cache, and the hub cannot give it: {cause}"
    if isinstance(error, errors.EntryNotFoundError):
        file = str(error.response.url).rpartition("/")[2]
        return f"the hub has no {file} there; a model needs safetensors, or is org/name/file.gguf"
    return f"the download failed: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
