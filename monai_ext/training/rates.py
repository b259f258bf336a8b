"""The optimisers, and their learning rate at each step: from the built-in schedule, or from a user's scheduler."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from monai.handlers import LrScheduleHandler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from monai_ext.utils.arguments import amount

logger = logging.getLogger(__name__)


def build_optimizer(
    definition: Callable[..., Optimizer], params: Iterable[torch.Tensor], lr: float, **arguments: Any
) -> Optimizer:
    """
    An optimiser for these parameters. Adam and AdamW are fused, unless you choose their implementation.

    Args:
        definition: its class, or a `functools.partial` of that.
        params: the parameters that it changes.
        lr: the learning rate after the warm-up.
        arguments: further arguments of the class.
    """
    amount("learning_rate", lr)
    if not callable(definition):
        raise ValueError(
            f"optimizer is {definition!r}, but it must be a class, or in a config a block such as "
            "{_target_: torch.optim.AdamW, _mode_: callable}."
        )
    own = getattr(definition, "keywords", {}).get("lr", lr)
    if own != lr:
        raise ValueError(
            f"The optimizer has lr={own}, which conflicts with learning_rate={lr}. Take lr out of the optimizer, and "
            "set learning_rate."
        )
    is_adam = getattr(definition, "func", definition) in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and not {"fused", "foreach", "differentiable"} & {*getattr(definition, "keywords", ()), *arguments}:
        arguments["fused"] = True
    return definition(params, lr=lr, **arguments)


def check_optimizer(name: str, optimizer: Optimizer, network: torch.nn.Module) -> None:
    """Raise unless the optimiser is one for this network."""
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"The {name}'s optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}."
        )
    if not {parameter for group in optimizer.param_groups for parameter in group["params"]} <= {*network.parameters()}:
        raise ValueError(
            f"The {name}'s optimizer has parameters of another network, which wouldn't be trained. In a config where "
            "`network` is an expression, leave it as it is, and edit the block that it comes from."
        )


class LearningRates:
    """
    Sets the rates of the optimisers, except those that have a scheduler or whose rate something else has changed.

    Args:
        optimizers: the optimisers by name. The rates that they have now are the ones after the warm-up.
        schedule: gives the rate of a step from that rate.
        handlers: the user's handlers, among which the `LrScheduleHandler`s are looked for.
    """

    def __init__(
        self, optimizers: Mapping[str, Optimizer], schedule: Callable[[float, int], float], handlers: Sequence[Any]
    ) -> None:
        self.optimizers = optimizers
        self.schedule = schedule
        self.schedulers: list[Any] = [each.lr_scheduler for each in handlers if isinstance(each, LrScheduleHandler)]
        self._base = {name: _rates(optimizer) for name, optimizer in optimizers.items()}
        self._last = dict(self._base)  # Only for the optimisers that are still on the built-in schedule.

    def apply(self, step: int) -> None:
        """Set the rates for this step."""
        for name, last in list(self._last.items()):
            optimizer = self.optimizers[name]
            if _rates(optimizer) != last or self._has_scheduler(optimizer):
                logger.info("Your scheduler sets the %s's learning rate, so it has no other warm-up or decay.", name)
                del self._last[name]
            else:
                self._last[name] = [self.schedule(rate, step) for rate in self._base[name]]
                _set_rates(optimizer, self._last[name])

    def state_dict(self) -> list[dict[str, Any]]:
        """How far each of the user's schedulers has come."""
        return [
            {"class": type(scheduler).__name__, "steps": scheduler.last_epoch}
            if _counts_steps(scheduler)
            else {"class": type(scheduler).__name__, "state": scheduler.state_dict(), "lr": _rates(scheduler.optimizer)}
            for scheduler in self.schedulers
        ]

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Bring the schedulers to where they were. One that is new, or of another class, starts from its beginning."""
        for scheduler, saved in zip(self.schedulers, states, strict=False):
            if saved["class"] != type(scheduler).__name__:
                continue
            if "state" in saved:
                scheduler.load_state_dict(saved["state"])
                _set_rates(scheduler.optimizer, saved["lr"])
                continue
            # Stepping it, unlike loading its state, leaves its arguments as they are configured now.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(saved["steps"] - scheduler.last_epoch):
                    scheduler.step()

    def _has_scheduler(self, optimizer: Optimizer) -> bool:
        is_marked = "initial_lr" in optimizer.param_groups[0]  # PyTorch's schedulers leave this key.
        return is_marked or any(scheduler.optimizer is optimizer for scheduler in self.schedulers)


def _counts_steps(scheduler: Any) -> bool:
    return hasattr(scheduler, "last_epoch") and not isinstance(scheduler, ReduceLROnPlateau)


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _set_rates(optimizer: Optimizer, rates: Sequence[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
