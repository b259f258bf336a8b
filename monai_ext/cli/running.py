"""From a parsed command line to a workflow, and from how it ended to an exit status."""

from __future__ import annotations

import logging
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from monai_ext.cli.commands import Command
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.parallel.errors import noting_failure
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.shared import PreprocessingSettings, RuntimeSettings
from monai_ext.settings.training import Training, WholeTraining
from monai_ext.utils.files import printable
from monai_ext.utils.status import exit_status, reset_status
from monai_ext.workflows.batch.report import FailedInputsError

logger = logging.getLogger("monai_ext")

# The arguments in which a job's function takes the settings that it shares with others.
_SHARED = {
    "preprocessing": (Preprocessing, PreprocessingSettings.declared()),
    "runtime": (Runtime, RuntimeSettings.declared()),
}


def run_command(command: Command, options: dict[str, Any]) -> int:
    """Run a command with the options that its user gave. Returns the exit status."""
    reset_status()
    with _logging_to_console():
        try:
            with noting_failure():
                result = _call(command, options)
        except FailedInputsError as error:
            if os.environ.get("RANK", "0") == "0":  # Every rank has the whole report.
                logger.error("%s", error)
            return 1
        except (ValueError, OSError) as error:
            logger.error("%s", error)
            return exit_status()
        except KeyboardInterrupt:
            logger.error("Interrupted.")
            return 130
    if isinstance(result, str):
        print(printable(result))
    return 1 if result is False else 0


def _call(command: Command, options: dict[str, Any]) -> Any:
    function = pkgutil.resolve_name(f"monai_ext.{command.function}")
    if issubclass(command.settings, Training | WholeTraining):
        return function(command.settings, options)
    shared = {each.name for each in command.settings.shared}
    for argument, (holder, settings) in _SHARED.items():
        names = shared & settings.keys()
        if names:
            options[argument] = holder(**{name: options.pop(name) for name in names & options.keys()})
    return function(**{name: each.default for name, each in command.settings.declared().items()} | options)


class _Console(logging.Handler):
    """Writes above the progress bars rather than through them."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr if prefix else sys.stdout)


@contextmanager
def _logging_to_console() -> Iterator[None]:
    handler = _Console()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
