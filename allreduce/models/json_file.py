"""Reads the JSON files of a model's folder."""

import json
import os
from pathlib import Path
from typing import Any

from allreduce.errors import ModelError
from allreduce.models.regular_file import check_downloaded, open_regular

_MAX_BYTES = 64 << 20  # The largest tokenizer.json in use has half of that.


def read_json(path: Path) -> dict[str, Any]:
    with open_regular(path) as file:
        check_downloaded(path, file)
        if os.fstat(file.fileno()).st_size > _MAX_BYTES:
            raise ModelError(f"{path}: over {_MAX_BYTES >> 20} MiB, too large for a model's JSON")
        text = file.read()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path}: not a JSON object")
    return content
