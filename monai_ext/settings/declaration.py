"""A setting is one field of a dataclass, made by `setting`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from monai_ext.settings.kinds import SCHEDULE, Kind

Own = TypeVar("Own", bound="Settings")

#: In place of a default: the setting must be given.
REQUIRED: Any = dataclasses.MISSING


@dataclass(frozen=True)
class Setting:
    """
    All that is declared about one setting. Its name is its field's, its config's key and its Python argument's.

    Attributes:
        default: its value if none is given. With None, `help` says what happens then.
        kind: how its value is typed and checked.
        help: a phrase for `--help` and for the function's docstring.
        flags: its flags, if they aren't just its name with hyphens. A word in capitals makes it positional.
        group: the heading under which `--help` lists it.
        kept: whether a resumed run keeps the value that it had, unless another is given.
        new_run: the value of a kept setting in a new run, unless another is given.
    """

    default: Any
    kind: Kind
    help: str
    flags: str = ""
    group: str = ""
    kept: bool = False
    new_run: Any = None
    name: str = ""

    @property
    def description(self) -> str:
        """The help, with the default where that says something."""
        if self.kept:
            new = "" if self.new_run is None else f"{self.new_run:g}, or "
            return f"{self.help} (default: {new}that of a resumed run)"
        is_shown = self.default is not REQUIRED and self.default is not False and self.default not in (None, ())
        return f"{self.help} (default: {self.default})" if is_shown else self.help

    def is_expression(self, value: Any) -> bool:
        """Whether a config is to evaluate the value. Text is an expression only where a function is wanted."""
        return self.kind is SCHEDULE and isinstance(value, str)

    def checked(self, value: Any) -> Any:
        """The value in its usual form. None passes where it is the default."""
        return value if value is None and self.default is None else self.kind.check(self.name, value)


def setting(default: Any, kind: Kind, help: str, **more: Any) -> Any:
    """Declare a field of a `Settings` class. The arguments are the attributes of `Setting`."""
    return field(default=default, metadata={"setting": Setting(default, kind, help, **more)})


def redeclared(owner: type[Settings], name: str, **changes: Any) -> Any:
    """Declare the setting `name` of another class, with another default or help."""
    changed = replace(owner.declared()[name], **changes)
    return field(default=changed.default, metadata={"setting": changed})


@dataclass(eq=False)
class Settings:
    """The values of a job's settings, each checked by its kind."""

    #: Settings of other classes, which are flags of the job's command and keys of its config too.
    shared: ClassVar[Sequence[Setting]] = ()

    def __post_init__(self) -> None:
        for name, declaration in self.declared().items():
            setattr(self, name, declaration.checked(getattr(self, name)))

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """The class's own settings by name."""
        fields = (each for each in dataclasses.fields(cls) if "setting" in each.metadata)
        return {each.name: replace(each.metadata["setting"], name=each.name) for each in fields}

    @classmethod
    def only(cls, *names: str) -> list[Setting]:
        """Some of the class's settings, or without names all that have a flag, for another class's `shared`."""
        declared = cls.declared()
        return [declared[name] for name in names] or [each for each in declared.values() if each.kind.metavar]

    @classmethod
    def keys(cls) -> dict[str, Setting]:
        """The class's own and its shared settings by name."""
        declared = cls.declared()
        return declared | {each.name: each for each in cls.shared if each.name not in declared}

    @classmethod
    def checked_keys(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values that were given for some of the `keys`, each in its usual form. An expression stays text."""
        keys = cls.keys()
        unknown = sorted(given.keys() - keys.keys())
        if unknown:
            raise TypeError(f"There is no setting {unknown[0]!r} here.")
        return {
            name: value if keys[name].is_expression(value) else keys[name].checked(value)
            for name, value in given.items()
        }

    def kept(self) -> dict[str, Any]:
        """The values that a checkpoint holds."""
        return {name: getattr(self, name) for name, each in self.declared().items() if each.kept}

    def resumed(self: Own, earlier: Mapping[str, Any]) -> Own:
        """A copy in which each kept setting that wasn't given has its `earlier` value, or else a new run's."""
        declared = self.declared()
        unset = [name for name, value in self.kept().items() if value is None]
        return replace(self, **{name: earlier.get(name, declared[name].new_run) for name in unset})
