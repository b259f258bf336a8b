"""The packaged bundle, and what its configs call to fail as clearly as the commands do."""

from __future__ import annotations

import inspect
import logging
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from traceback import walk_stack
from types import TracebackType
from typing import Any

from monai import bundle
from monai.bundle import ConfigParser

from monai_ext.parallel.errors import noting_failure
from monai_ext.settings.training import TRAININGS
from monai_ext.utils.status import exit_status
from monai_ext.workflows.batch.report import FailedInputsError
from monai_ext.workflows.config import checks
from monai_ext.workflows.config.checks import BUNDLE, Requirement

logger = logging.getLogger(__name__)


def check_keys(required: Sequence[Requirement] = ()) -> None:
    """
    Refuse a mistyped or missing key of the config that is being run. List it under that config's ``initialize``.

    MONAI adds whatever the command line names, so ``--num_split 4`` would change nothing and say nothing. A key counts
    as mistyped if it holds a plain value and nothing refers to it. A key of another packaged config is accepted in an
    overlay, which may serve several, and refused as a flag. A path with a ``#`` is refused, because MONAI changes it.

    From the command line, a later refusal or failure ends the run with its message and the commands' exit status.

    Args:
        required: keys that must not be null. Of a list in their place, one is enough. ``{block: list}`` asks for one
            of the list only as long as that block refers to it, so that the block can be replaced.
    """
    parser, flags = _running_config()
    if _is_command_line():
        sys.excepthook = partial(_report_refusal, sys.excepthook)
    checks.check_paths(parser, sys.argv if _is_command_line() else [])
    checks.check_unknown_keys(parser.get(), flags)
    checks.check_required_keys(parser.get(), required)
    training = TRAININGS.get(parser.get("_training"))
    if training:
        checks.check_training_values(parser.get(), training)
        checks.take_rate_from_optimizer(parser, training)


def run_job(job: Callable[[], Any]) -> Any:
    """Call a component that has ``_mode_: callable``. If it fails, this process doesn't wait for the other ranks."""
    with noting_failure():
        return job()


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
    logger.info("The bundle's configs are in %s.", folder / "configs")
    return folder


def config_mistake(error: BaseException) -> Exception | None:
    """The error to show in one line, if this one is MONAI's report of a mistake or of failed inputs. Otherwise None."""
    cause = error.__cause__
    if type(error) is RuntimeError and isinstance(cause, ValueError | OSError | FailedInputsError):
        return cause
    if isinstance(error, ModuleNotFoundError) and str(error).startswith("Cannot locate"):
        return ValueError(f"{error} Check that `_target_`.")
    is_bad_call = isinstance(cause, TypeError) and "argument" in str(cause) and exit_status() == 2
    is_bad_expression = str(error).startswith("Failed to evaluate")
    if type(error) is RuntimeError and (is_bad_call or is_bad_expression):
        what = " ".join(str(error).split()) if is_bad_expression else str(error).partition(" with keywords")[0]
        return ValueError(f"{what}: {cause}")
    return None


def _running_config() -> tuple[ConfigParser, set[str]]:
    """
    The parser that is building the calling component, and the keys that `monai.bundle.run` was given as flags.

    MONAI passes a component neither, so the stack is the only way to them. In a config, the reference ``"@"`` to the
    whole is circular, and the macro ``"%"`` copies the whole, whose components MONAI then builds a second time.
    """
    frames = [frame for frame, _ in walk_stack(inspect.currentframe())]
    parsers = [frame.f_locals["self"] for frame in frames if isinstance(frame.f_locals.get("self"), ConfigParser)]
    if not parsers:
        raise RuntimeError("check_keys works only as a component of a bundle config.")
    run = inspect.unwrap(bundle.run).__code__
    return parsers[0], {key for frame in frames if frame.f_code is run for key in frame.f_locals["override"]}


def _is_command_line() -> bool:
    return getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__"


def _report_refusal(
    otherwise: Callable[..., Any], kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """A `sys.excepthook` that takes a component's refusal out of the `RuntimeError` in which MONAI wraps it."""
    mistake = config_mistake(error)
    if mistake:
        # Not sys.stderr: torch.distributed's own hook replaces that with a buffer, which an exit would lose.
        print(f"error: {mistake}", file=sys.__stderr__)
        raise SystemExit(exit_status())
    otherwise(kind, error, traceback)
