"""Notes which of a GPU's blocks were filled from which files, so that those can be their homes.

The extension sees the copies from mapped files. safetensors' `load_file` goes through a buffer of its own.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._torch import patches
from offplan._torch.imports import Imports

LENGTH_BYTES = 8  # Before the header of a safetensors file.


def _note_tensors(path: str | os.PathLike[str], tensors: dict[str, Tensor]) -> None:
    large = {name: t for name, t in tensors.items() if t.is_cuda and t.nbytes >= _native.MIN_BYTES}
    if not large:
        return
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    for name, tensor in large.items():
        block, offset = _torch.address_of(_torch.storage_of(tensor)), header[name]["data_offsets"][0]
        _native.note_upload(block, tensor.nbytes, os.fsencode(os.path.abspath(path)), LENGTH_BYTES + length + offset)


def _loading(original: Callable[..., Any]) -> Callable[..., Any]:
    def load_file(filename: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(filename, *args, **kwargs)
        with contextlib.suppress(OSError, ValueError, LookupError), _torch.unseen():  # It is only a guess.
            _note_tensors(filename, tensors)
        return tensors

    return load_file


def watch() -> None:
    if torch.version.cuda:
        _native.watch_uploads(True)
        Imports({"safetensors.torch": lambda: patches.for_good.apply({patches.LOAD_FILE: _loading})})
