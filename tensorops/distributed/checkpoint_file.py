"""The bytes of a checkpoint: a line that names the format, a line of JSON, raw arrays, and a checksum of all that."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorops.runtime.files import replacing
from tensorops.scalar.numpy_forms import Array

FORMAT = 1
_FIRST_LINE = re.compile(rb"tensorops checkpoint (\d+)\n")
_CHECKSUM_BYTES, _BLOCK_BYTES = 32, 2**18


class NewerFormatError(Exception):
    """The file has a format that this release does not know."""


def write(path: Path, fields: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    listed = [{"name": name, "dtype": array.dtype.str, "shape": array.shape} for name, array in arrays.items()]
    header = f"tensorops checkpoint {FORMAT}\n{json.dumps({**fields, 'arrays': listed}, allow_nan=False)}\n"
    checksum = hashlib.sha256()
    with replacing(path) as stream:
        for content in memoryview(header.encode()), *(np.ascontiguousarray(array).data for array in arrays.values()):
            checksum.update(content)
            stream.write(content)
        stream.write(checksum.digest())
        stream.flush()
        os.fsync(stream.fileno())  # Otherwise a power cut could leave the new name on a file without its data.


def read(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the fields and the arrays. A damaged file raises ValueError."""
    with path.open("rb") as stream:
        if not (first := _FIRST_LINE.fullmatch(stream.readline(64))):
            raise ValueError("it does not start as a checkpoint does")
        if int(first[1]) != FORMAT:
            raise NewerFormatError(f"has format {int(first[1])}, and this release of tensorops reads format {FORMAT}")
        checksum, end = hashlib.sha256(first[0]), os.fstat(stream.fileno()).st_size - _CHECKSUM_BYTES
        for start in range(first.end(), end, _BLOCK_BYTES):
            checksum.update(stream.read(min(_BLOCK_BYTES, end - start)))
        if stream.read() != checksum.digest():
            raise ValueError("its checksum does not match")
        stream.seek(first.end())
        fields, arrays = json.loads(stream.readline()), {}
        for entry in fields["arrays"]:
            if (dtype := np.dtype(entry["dtype"])).kind not in "biufc":
                raise ValueError(f"it holds an array of {dtype}")
            array = np.empty(entry["shape"], dtype)
            stream.readinto(array.reshape(-1).view(np.uint8).data)
            arrays[entry["name"]] = array.astype(dtype.newbyteorder("="), copy=False)
        if stream.tell() != end:
            raise ValueError("its arrays are not of the sizes that it lists")
    return fields, arrays
