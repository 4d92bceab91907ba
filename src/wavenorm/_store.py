"""What was measured on a GPU, kept between runs: one JSON file for each model of GPU.

{"version": 1, "device": "NVIDIA H100 80GB HBM3", "entries": {key: value}}
"""

import fcntl
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from wavenorm._errors import StoreWarning

VERSION = 1
# Entries that could not be written, by file. They serve this process.
_unsaved: dict[Path, dict[str, Any]] = {}


class _ForeignError(Exception):
    """The file is sound, but not this release's to read or change."""


def path_for(device_name: str) -> Path:
    """Return a GPU's file."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("WAVENORM_CACHE_DIR") or cache / "wavenorm")
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', device_name.lower()).strip('-')}.json"


def load(device_name: str) -> dict[str, Any]:
    """Return a GPU's entries. A file that cannot be read has none."""
    path = path_for(device_name)
    try:
        entries = _read(path, device_name)
    except (OSError, ValueError, _ForeignError) as error:
        warnings.warn(f"wavenorm is ignoring {path}: {error}", StoreWarning, stacklevel=2)
        entries = {}
    return entries | _unsaved.get(path, {})


def save(device_name: str, key: str, value: Any) -> None:
    """Add an entry. Writers take turns, and a reader sees the old file or the new one."""
    path = path_for(device_name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                entries = _read(path, device_name)
            except ValueError:
                path.replace(path.with_suffix(".damaged"))
                entries = {}
            with (draft := path.with_suffix(".draft")).open("w") as file:
                json.dump(
                    {"version": VERSION, "device": device_name, "entries": {**entries, key: value}}, file
                )
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except (OSError, _ForeignError) as error:
        _unsaved.setdefault(path, {})[key] = value
        warnings.warn(f"wavenorm cannot add to {path}: {error}", StoreWarning, stacklevel=2)


def _read(path: Path, device_name: str) -> dict[str, Any]:
    if not path.exists():
        return {}
    match json.loads(path.read_bytes()):
        case {"version": int(version)} if version > VERSION:
            raise _ForeignError(f"it has version {version}, and this release reads up to {VERSION}")
        case {"version": 1, "device": str(name), "entries": dict(entries)}:
            if name != device_name:
                raise _ForeignError(f"it is for {name}")
            return entries
    raise ValueError("it is damaged")
