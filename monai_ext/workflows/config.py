"""What bundle configs call to fail as clearly as the commands do."""

from __future__ import annotations

import difflib
import inspect
import json
import logging
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from monai.bundle import ConfigParser

from monai_ext.workflows.report import FailedInputsError

__all__ = ["check_keys", "copy_bundle", "run_job"]

logger = logging.getLogger(__name__)

BUNDLE = Path(__file__).parents[1] / "bundle"


def check_keys(required: Sequence[str | Sequence[str]] = ()) -> None:
    """
    Refuse a mistyped or missing key of the config that is being run. List it under that config's ``initialize``.

    MONAI adds whatever the command line names, so ``--num_split 4`` would change nothing and say nothing. A key counts
    as mistyped if it holds a plain value, nothing refers to it, and none of the packaged configs has it.

    Args:
        required: keys that must not be null. Of a list in their place, one is enough.
    """
    config = _running_config()
    used = {*re.findall(r"@(\w+)", json.dumps(config, default=str)), "bundle_root"}
    packaged = [yaml.safe_load(file.read_bytes()) for file in (BUNDLE / "configs").glob("*.yaml")]
    plain = sorted(key for key, value in config.items() if not key.startswith("_") and _is_plain(value))
    keys = [key for key in plain if key in used]
    for key in plain:
        if key in used or any(key in other for other in packaged if "run" not in other):  # An overlay serves several.
            continue
        if not any(key in other for other in packaged):
            close = difflib.get_close_matches(key, keys, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Its keys are: {', '.join(keys)}."
            _stop(ValueError(f"This config has no key `{key}`. {hint}"), 2)
        logger.warning("This config doesn't use the key `%s`.", key)
    for choice in required:
        names = [choice] if isinstance(choice, str) else choice
        if all(config.get(name) in (None, "") for name in names):
            flags = " or ".join(f"`--{name} VALUE`" for name in names)
            _stop(ValueError(f"The key `{'` or `'.join(names)}` is missing. Set it in the config, or add {flags}."), 2)


def run_job(job: Callable[[], Any]) -> Any:
    """Call a component that has ``_mode_: callable``. From the command line, it ends with the commands' exit status."""
    try:
        return job()
    except FailedInputsError as error:
        _stop(error, 1)
    except (ValueError, OSError) as error:
        _stop(error, 2)


def copy_bundle(folder: str | Path) -> Path:
    """Copy the packaged bundle into a folder. A file there that has been edited is never overwritten."""
    folder = Path(folder).expanduser()
    copies = {file: folder / file.relative_to(BUNDLE) for file in sorted(BUNDLE.rglob("*")) if file.is_file()}
    for file, copy in copies.items():
        if copy.exists() and copy.read_bytes() != file.read_bytes():
            raise FileExistsError(f"{copy} exists and differs from the packaged one. Move it, or use another folder.")
    for file, copy in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return folder


def _running_config() -> dict[str, Any]:
    """MONAI gives a component no way to ask for the config that it is part of, except by being called from it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(parser := frame.f_locals.get("self"), ConfigParser):
            return parser.get()
    raise RuntimeError("check_keys works only as a component of a bundle config.")


def _is_plain(value: Any) -> bool:
    """Expressions and components may be there for `--run_id` or `--net_id` to name."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, dict) and not str(value).startswith("$")


def _stop(error: Exception, status: int) -> NoReturn:
    """Under ``python -m monai.bundle``, the message would be buried in the middle of several tracebacks."""
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__":
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(status)
    raise error
