"""Opens a model from a GGUF file, a Hugging Face folder or the hub, and writes one as GGUF."""

import dataclasses
import os
from pathlib import Path

from allreduce.errors import ModelError
from allreduce.models.checkpoint import Checkpoint
from allreduce.models.files.gguf_reader import open_gguf
from allreduce.models.files.gguf_writer import write_gguf
from allreduce.models.files.huggingface import (
    CONFIG,
    INDEX,
    download,
    is_hub_name,
    open_folder,
    weight_files,
)

__all__ = ["open_checkpoint", "write_gguf"]


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Read the headers of a GGUF file, a Hugging Face folder, or a model on the hub.

    Only a string can name a model on the hub, as `org/name` or `org/name/file.gguf`.
    """
    name = os.fspath(model)
    if _exists(name):
        path = Path(name)
    elif not isinstance(model, str) or not is_hub_name(name):
        raise ModelError(f"{name}: no such file or folder")
    elif Path(owner := name.partition("/")[0]).is_dir():
        raise ModelError(f"{name}: no such file or folder ({owner} is here, so it is no hub name)")
    else:
        path = download(name)
    return dataclasses.replace(_open_path(path), name=name)


def _exists(name: str) -> bool:
    try:
        os.stat(name)  # noqa: PTH116 (`Path` takes "" for ".")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise ModelError(f"{name}: {str(error.strerror).lower()}") from error
    return True


def _open_path(path: Path) -> Checkpoint:
    if path.is_dir():
        return open_folder(path)
    if path.name in (CONFIG, INDEX):
        return open_folder(path.parent)
    if path.suffix == ".safetensors":
        if path.name not in weight_files(path.parent):
            raise ModelError(f"{path}: not among the weights of the model in its folder")
        return open_folder(path.parent)
    return open_gguf(path)
