"""Reading a config with its overlays, and refusing one that would take for ever to expand."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser
from monai.bundle.utils import merge_kv

from monai_ext.settings.shared import Location
from monai_ext.workflows.config.checks import packaged_keys

_MOST_VALUES = 100_000
_MOST_LEVELS = 50


def read_config(packaged: Sequence[Path], overlays: Sequence[Location]) -> ConfigParser:
    """A parser of the packaged files and then the overlays, each over those before it."""
    parser = ConfigParser(ConfigParser.load_config_files(packaged))
    for key, value in overlay_items(overlays):
        block, *inside = re.split("::|#", key.removeprefix("+"))
        if inside and block not in parser.get() and block in packaged_keys() - {"job"}:
            continue  # It edits a block of another config, which the overlay may serve too.
        try:
            merge_kv(parser, key, value)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"An overlay edits a block that {packaged[0].name} doesn't have ({error}).") from None
    _check_size(parser.get(), partial(_parts_of_value, parser), " with ".join(map(str, overlays)))
    return parser


def overlay_items(overlays: Sequence[Location]) -> list[tuple[str, Any]]:
    """The keys and values of some overlays, in order."""
    return [item for overlay in overlays for item in _read_overlay(Path(overlay).expanduser()).items()]


def _read_overlay(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() != ".json":  # Loading would already expand the aliases that are merged with `<<`.
            with path.open("rb") as file:
                _check_size(yaml.compose(file, yaml.SafeLoader), _parts_of_node, path)
        content = ConfigParser.load_config_file(path)
    except RecursionError:
        raise _too_large(path) from None
    except (yaml.YAMLError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is malformed: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise ValueError(f"{path} must hold keys with their values, such as `max_steps: 400`, but has {content!r:.80}.")
    return content


def _check_size(root: Any, parts_of: Callable[[Any], Iterable], source: object) -> None:
    waiting = [(root, 0)]
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        value, level = waiting.pop()
        if level > _MOST_LEVELS:
            break
        waiting += [(part, level + 1) for part in parts_of(value)]
    raise _too_large(source)


def _parts_of_node(node: Any) -> Iterable:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _parts_of_value(parser: ConfigParser, value: Any) -> Iterable:
    if isinstance(value, str) and value.startswith("%"):  # MONAI puts a copy of what it names in a macro's place.
        return [parser.get(value[1:])]
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _too_large(source: object) -> ValueError:
    return ValueError(
        f"{source} is too large: with its aliases and macros written out, a config may have {_MOST_VALUES:,} values, "
        f"nested {_MOST_LEVELS} deep. Refer to a block with @ instead of repeating it, and list scans in a datalist."
    )
