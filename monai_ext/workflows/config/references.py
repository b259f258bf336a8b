"""Following the references of a bundle config without building anything."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any


def references(config: Any) -> set[str]:
    """The ids that a config refers to, each as `key` or as `key::argument`."""
    found = re.findall(r"@(\w+(?:(?:::|#)\w+)?)", json.dumps(config, default=str))
    return {reference.replace("#", "::") for reference in found}


def needs(config: Mapping[str, Any], block: str, but_for: str = "") -> set[str]:
    """The ids that a block refers to, directly or through others than `but_for`."""
    found: set[str] = set()
    waiting = [block]
    while waiting:
        key, _, argument = waiting.pop().partition("::")
        value = config.get(key)
        new = references(value.get(argument) if argument and isinstance(value, dict) else value) - found
        found |= new
        waiting += new - {but_for}
    return found
