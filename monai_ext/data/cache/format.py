"""The bytes of a latent cache, as docs/cache.md specifies them. Every later release must still read these."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from monai_ext.data.cache.entry import CacheSettings, Entry, Moments
from monai_ext.data.errors import CacheError, DamageError
from monai_ext.data.io.files import Content
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry

# Version 2 only adds keys. Their defaults say what held for every file of version 1.
FORMAT_VERSION = 2

# Thousands of entries name the same few folders.
_shared_path = lru_cache(maxsize=64)(Path)


def dump_settings(settings: CacheSettings) -> bytes:
    """Return the content of ``cache.json``."""
    record = asdict(settings)
    document = {"format_version": FORMAT_VERSION, "settings": record, "crc32": _crc32(json.dumps(record))}
    return json.dumps(document, indent=2).encode() + b"\n"


def load_settings(path: Path) -> CacheSettings:
    """Read ``cache.json``."""
    with _detecting_damage(path):
        document = json.loads(path.read_bytes())
        _check_version(path, document["format_version"])
        if document["crc32"] != _crc32(json.dumps(document["settings"])):
            raise ValueError("it doesn't match its checksum")
        return CacheSettings(**document["settings"])


def dump_entry(entry: Entry, settings: CacheSettings, mu: torch.Tensor, sigma: torch.Tensor) -> bytes:
    """Return the content of an entry's file. It repeats the settings, so that it can't pass for another cache's."""
    arrays = {"mu": mu.contiguous().numpy(), "sigma": sigma.contiguous().numpy()}
    checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    record = {"format_version": FORMAT_VERSION, "settings": asdict(settings), "crc32": checksums, **asdict(entry)}
    text = json.dumps(record, default=str)
    return save(arrays, {"entry": text, "crc32": _crc32(text)})


def load_header(path: Path) -> tuple[Entry, CacheSettings]:
    """Read an entry's file up to its latent. This notices a wrong length, but not a wrong value in the latent."""
    with _detecting_damage(path), safe_open(path, "np") as file:
        return _parse(_record(path, file))


def load_entry(path: Path) -> tuple[Entry, CacheSettings, torch.Tensor, torch.Tensor]:
    """Read and check all of an entry's file. The tensors are μ and σ."""
    with _detecting_damage(path), safe_open(path, "np") as file:
        record = _record(path, file)
        tensors = []
        for name in ("mu", "sigma"):
            array = file.get_tensor(name)
            expected = (record["crc32"][name], record["shape"], np.float32)
            if (zlib.crc32(array.data), list(array.shape), array.dtype) != expected:
                raise ValueError("its latent doesn't match its checksum")
            tensors.append(torch.from_numpy(array))
        return *_parse(record), tensors[0], tensors[1]


def _record(path: Path, file: Any) -> dict[str, Any]:
    metadata = file.metadata()
    if metadata["crc32"] != _crc32(metadata["entry"]):
        raise ValueError("its header doesn't match its checksum")
    record = json.loads(metadata["entry"])
    _check_version(path, record["format_version"])
    return record


def _parse(record: dict[str, Any]) -> tuple[Entry, CacheSettings]:
    listed = record["scan"]
    shared = {key: listed[key] and _shared_path(listed[key]) for key in ("root", "datalist", "dataset_dir")}
    scan = Scan(
        Path(listed["path"]),
        modality=listed["modality"],
        sections=tuple(listed["sections"]),
        fields=listed["fields"],
        other_paths=tuple(map(Path, listed.get("other_paths", ()))),
        other_datalists=tuple((_shared_path(a), _shared_path(b)) for a, b in listed.get("other_datalists", ())),
        **shared,
    )
    entry = Entry(
        scan=scan,
        content=Content(**record["content"]),
        flip=record["flip"],
        geometry=Geometry(**record["geometry"]),
        shape=record["shape"],
        moments=Moments(**record["moments"]),
        frozen=record["frozen"],
    )
    return entry, CacheSettings(**record["settings"])


def _crc32(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise CacheError(
            f"{path} has format version {version}, but this release reads only up to {FORMAT_VERSION}. "
            "Upgrade monai_ext."
        )


@contextmanager
def _detecting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{path} is damaged ({error}). Run `monai-ext encode` again to repair it.") from error
