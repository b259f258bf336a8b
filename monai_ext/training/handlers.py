"""The user's handlers: checking them, and saving and restoring their state."""

from __future__ import annotations

import io
import logging
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ignite.handlers import EMAHandler
from monai.utils import ensure_tuple

logger = logging.getLogger(__name__)


def checked_handlers(name: str, handlers: Any) -> list[Any]:
    """The handlers as a list, with each only once."""
    distinct = list({id(handler): handler for handler in ensure_tuple(handlers or ())}.values())
    for handler in distinct:
        if not hasattr(handler, "attach"):
            raise ValueError(f"{name} has {handler!r}, but it must list MONAI or ignite handlers, which have `attach`.")
    return distinct


def has_state(handler: Any) -> bool:
    """Whether a checkpoint holds something of this handler."""
    return isinstance(handler, EMAHandler) or (hasattr(handler, "state_dict") and hasattr(handler, "load_state_dict"))


def save_states(handlers: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Each state is a file within the checkpoint, so that one which is unsafe to load can't spoil the whole."""
    states = {}
    for name, handler in _by_name(handlers).items():
        file = io.BytesIO()
        torch.save(_owner_of_state(handler).state_dict(), file)
        states[name] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return states


def load_states(handlers: Sequence[Any], states: Mapping[str, torch.Tensor], step: int) -> None:
    """Bring the handlers to where they were after this step. The networks must have been restored already."""
    for name, handler in _by_name(handlers).items():
        if isinstance(handler, EMAHandler):
            handler.ema_model.load_state_dict(handler.model.state_dict())  # for one that joins the run now
            if getattr(handler, "momentum_scheduler", None):
                handler.momentum_scheduler.event_index = step  # type: ignore[union-attr]
        if name not in states:
            continue
        try:
            state = torch.load(io.BytesIO(states[name].numpy().tobytes()), weights_only=True)
        except pickle.UnpicklingError:
            logger.warning("%s starts afresh: to resume, its state must hold only tensors, numbers and text.", name)
        else:
            _owner_of_state(handler).load_state_dict(state)


def _by_name(handlers: Sequence[Any]) -> dict[str, Any]:
    """Handlers are counted within their class, so that adding one of another class to a run mixes nothing up."""
    counts: Counter[str] = Counter()
    named = {}
    for handler in filter(has_state, handlers):
        kind = type(handler).__name__
        counts[kind] += 1
        named[f"{kind} {counts[kind]}"] = handler
    return named


def _owner_of_state(handler: Any) -> Any:
    return handler if hasattr(handler, "state_dict") else handler.ema_model
