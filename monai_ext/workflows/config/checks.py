"""Finding the mistakes in a bundle config that MONAI would pass over in silence."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_ext.settings.training import Training
from monai_ext.workflows.config.references import needs, references

logger = logging.getLogger(__name__)

Requirement = str | Sequence[str] | Mapping[str, Sequence[str]]

BUNDLE = Path(__file__).parents[2] / "bundle"
CONFIGS = BUNDLE / "configs"
#: The name under which a config's expressions find the values that a command or a Python function was given.
GIVEN = "_given"

# A training reads neither of these blocks, so they pass only in the form that sets nothing.
_UNREAD_BLOCKS = {"job": "$@trainer.run", "loop": "monai_ext.workflows.TrainingLoop"}
_PATH_KEY = re.compile(r"(^|_|::)(dir|weights|datalist|masks?|given|init|inpaint|model|path|file|folder|root)$")


def check_unknown_keys(config: Mapping[str, Any], flags: Collection[str]) -> None:
    """
    Refuse a setting that nothing refers to. Unless it is one of the `flags`, another config may have it.

    A component or an expression may be there for `--run_id` to name, so it passes unless its name is nearly a key's.
    """
    used = {*(reference.partition("::")[0] for reference in references(config)), "bundle_root"}
    known = sorted(key for key in config if key in used and not key.startswith("_"))
    for key, value in config.items():
        if key.startswith("_") or key in used:
            continue
        if key in _UNREAD_BLOCKS and "trainer" in config:
            if not _sets_nothing(key, value):
                raise ValueError(f"This config has no key `{key}`. Put the settings under it at the top level.")
        elif key in packaged_keys() and key not in flags:
            continue
        elif key in packaged_keys() or is_plain(value) or difflib.get_close_matches(key, known, cutoff=0.85):
            plain = [name for name in known if is_plain(config[name]) or isinstance(config[name], str)]
            close = difflib.get_close_matches(key, plain if is_plain(value) else known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Its keys are: {', '.join(plain)}."
            raise ValueError(f"This config has no key `{key}`. {hint}")
        elif isinstance(value, dict) and value and "_target_" not in value:
            raise ValueError(
                f"Nothing reads the settings under `{key}`, such as `{next(iter(value))}`. Put them at the top level."
            )


@cache
def packaged_keys() -> set[str]:
    """The keys of all the bundle's configs."""
    return {key for file in CONFIGS.glob("*.yaml") for key in ConfigParser.load_config_file(file)}


def _sets_nothing(key: str, block: Any) -> bool:
    if not isinstance(block, dict) or block.get("_target_") != _UNREAD_BLOCKS[key]:
        return False
    return all(value == f"@{name}" for name, value in block.items() if not name.startswith("_"))


def check_required_keys(config: Mapping[str, Any], required: Sequence[Requirement]) -> None:
    """Refuse a config that lacks one of the `required` keys, which are given as for `check_keys`."""
    for requirement in required:
        if isinstance(requirement, Mapping):
            names = [key for block, keys in requirement.items() for key in keys if key in needs(config, block, "plan")]
        else:
            names = list(ensure_tuple(requirement))
        if names and all(config.get(name) in (None, "") for name in names):
            flags = " or ".join(f"`--{name} VALUE`" for name in names)
            raise ValueError(f"The key `{'` or `'.join(names)}` is missing. Set it in the config, or add {flags}.")


def check_training_values(config: Mapping[str, Any], training: type[Training]) -> None:
    """Refuse a plain value that its setting can't have. The result of an expression is checked where it is used."""
    for name, setting in training.keys().items():
        value = config.get(name)
        if value is not None and is_plain(value) and not re.search("[@%]", str(value)) and not name.endswith("_dir"):
            setting.checked(value)


def take_rate_from_optimizer(parser: ConfigParser, training: type[Training]) -> None:
    """Let an `lr` in the block `optimizer` take the place of a `learning_rate` that is at its default."""
    block = parser.get("optimizer")
    given = parser.globals.get(GIVEN, {}).get("optimizer")
    rate = block.get("lr") if isinstance(block, dict) else getattr(given, "keywords", {}).get("lr")
    own = parser["learning_rate"]
    is_default = own == training.declared()["learning_rate"].default or references(own) & {"plan", "_small"}
    if rate is not None and is_default and not references(rate) & {"learning_rate"}:
        logger.info("The optimizer's lr takes the place of the default learning_rate.")
        parser["learning_rate"] = rate
        parser.parse()


def check_paths(parser: ConfigParser, command_line: Sequence[str]) -> None:
    """Refuse a path that MONAI has changed. It turns `#` into `::`, and its command line takes `#` for a comment."""
    typed = dict(_options(command_line))
    for key, item in list(parser.ref_resolver.items.items()):
        if key.startswith("_") or not _PATH_KEY.search(key):
            continue
        is_top_level = "::" not in key
        value = item.get_config()
        if str(value).startswith(f"${GIVEN}"):
            continue
        if is_top_level and isinstance(value, str):
            value = parser.ref_resolver.get_resolved_content(key)
        elif not is_plain(value) or "@" in str(value):
            continue
        for path in ensure_tuple(value):
            if isinstance(path, str) and "::" in path:
                if not _really_has_colons(path):
                    raise _changed_path(key, path.replace("::", "#"), path)
            elif "#" in typed.get(key, "") and typed[key][0] not in "$@%":
                raise _changed_path(key, typed[key], path)
        if is_top_level and key.endswith("_dir") and type(value) in (int, float):
            raise ValueError(f"{key} was read as the number {value}. Put ./ before a folder whose name is a number.")


def _really_has_colons(path: str) -> bool:
    """Whether the file or folder with `::` in its name exists, and none with `#` in its place."""
    start, _, rest = os.path.expanduser(path).rpartition("::")
    name = f"{start}::{rest.split(os.sep)[0]}"
    return os.path.exists(name) and not os.path.exists(name.replace("::", "#"))


def _changed_path(key: str, meant: str, found: object) -> ValueError:
    expression = " + chr(35) + ".join(map(repr, meant.split("#")))
    return ValueError(
        f"MONAI reads the # in a path as its own sign, so {key} would be {found} and not {meant}. Use another name, "
        f'or write it in a config file as: {key}: "${expression}"'
    )


def _options(command_line: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each `--key value` and `--key=value`, as it was typed."""
    for word, following in zip(command_line, [*command_line[1:], ""], strict=False):
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            yield key.replace("-", "_").replace("#", "::"), value if equals else following


def is_plain(value: Any) -> bool:
    """Whether a value holds no expression and no block."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    return not isinstance(value, dict) and not str(value).startswith("$")
