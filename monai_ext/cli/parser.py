"""The command line, made from the settings' declarations."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from monai_ext import __version__
from monai_ext.cli.commands import COMMANDS, GROUPS
from monai_ext.settings.declaration import REQUIRED, Setting, Settings
from monai_ext.settings.kinds import SWITCH
from monai_ext.settings.training import Training, WholeTraining


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns the exit status: 0 all done, 1 something failed, 2 nothing was done."""
    words = vars(_build_parser().parse_args(argv))
    command, parser = words.pop("command")
    try:
        options = {name: _read(command.settings, name, each) for name, each in words.items()}
    except ValueError as error:
        parser.error(str(error))
    # PyTorch's OpenMP threads spin long after each operator, which makes small ones crawl beside another busy program.
    # OpenMP reads this setting once, as PyTorch is imported.
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")

    from monai_ext.cli.running import run_command

    return run_command(command, options)


def flags_of(setting: Setting) -> list[str]:
    """The spellings of a setting's flag, or the word that stands for it if it is positional."""
    return setting.flags.split() or [f"--{setting.name.replace('_', '-')}"]


def _build_parser() -> argparse.ArgumentParser:
    """The parser collects only the flags that are given, each as its words under the name of its setting."""
    parser = argparse.ArgumentParser(
        prog="monai-ext",
        description="Encode CT and MR scans, train latent diffusion models on them, generate scans and score those.",
        epilog="The exit status is 0 if all was done, 1 if something failed on the way, and 2 if nothing was done.",
    )
    parser.add_argument("--version", action="version", version=f"monai-ext {__version__}")
    groups = {"": parser.add_subparsers(required=True, metavar="COMMAND", title="commands")}
    for full_name, command in COMMANDS.items():
        group, _, name = full_name.rpartition(" ")
        if group not in groups:
            parent = groups[""].add_parser(group, help=GROUPS[group], description=GROUPS[group])
            groups[group] = parent.add_subparsers(required=True, metavar="COMMAND", title="commands")
        own = groups[group].add_parser(
            name, help=command.summary, description=command.summary, argument_default=argparse.SUPPRESS
        )
        own.set_defaults(command=(command, own))
        _add_flags(own, command.settings)
    return parser


def _add_flags(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    headings: dict[str, Any] = {"": parser}
    for name, setting in settings.keys().items():
        kind = setting.kind
        if kind.metavar is None:
            continue
        if setting.group not in headings:
            headings[setting.group] = parser.add_argument_group(setting.group)
        add = partial(headings[setting.group].add_argument, help=setting.description.replace("%", "%%"))
        flags = flags_of(setting)
        is_required = setting.default is REQUIRED
        if not flags[0].startswith("-"):
            add(name, metavar=flags[0], nargs="?" if kind.nargs == 1 and not is_required else kind.nargs)
        elif kind is SWITCH and _undoes_overlays(settings, name):
            add(*flags, dest=name, metavar=kind.metavar, nargs="?", const="true")
        elif kind is SWITCH:
            add(*flags, dest=name, action="store_const", const="true")
        else:
            action = "extend" if kind.repeats else "store"
            add(*flags, dest=name, metavar=kind.metavar, nargs=kind.nargs, action=action, required=is_required)


def _read(settings: type[Settings], name: str, words: str | list[str]) -> Any:
    setting = settings.keys()[name]
    words = [words] if isinstance(words, str) else words
    if words in (["null"], ["None"]) and setting.default is None and _undoes_overlays(settings, name):
        return None
    return setting.kind.read(words)


def _undoes_overlays(settings: type[Settings], name: str) -> bool:
    """Whether the flag takes `false` or `null`, to take back what an overlay has set."""
    return issubclass(settings, Training | WholeTraining) and name != "small"
