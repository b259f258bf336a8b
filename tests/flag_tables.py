"""Writes the manual's tables of flags from the settings' declarations: `python -m tests.flag_tables`."""

from collections import defaultdict
from pathlib import Path

from monai_ext.cli.commands import COMMANDS
from monai_ext.cli.parser import flags_of
from monai_ext.settings.kinds import SWITCH

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
MARK = "<!-- `python -m tests.flag_tables` writes the rest of this page. -->\n"
TRAININGS = ["train autoencoder", "train diffusion", "train controlnet"]


def rows():
    """Return the commands that have each flag with each meaning. `train all` is named only where it has its own."""
    commands = defaultdict(list)
    for name in sorted(COMMANDS, key=lambda name: name == "train all"):
        for setting in COMMANDS[name].settings.keys().values():
            flags = flags_of(setting)
            if setting.kind.metavar and flags[0].startswith("-"):
                value = "" if setting.kind is SWITCH else f" {setting.kind.metavar}"
                more = "" if setting.kind.nargs in (0, 1) else " …"
                own = commands[f"`{', '.join(flags)}{value}{more}`", setting.description]
                if name != "train all" or not own:
                    own.append(name)
    return commands


def heading_of(commands):
    if commands == ["sample"]:
        return "Sampling"
    if all(name.startswith("train") for name in commands):
        return "Training"
    return "Shared by several commands" if len(commands) > 1 else "Other commands"


def tables():
    lines = {heading: [] for heading in ("Shared by several commands", "Training", "Sampling", "Other commands")}
    for (flag, meaning), commands in rows().items():
        names = ", ".join(commands).replace(", ".join(TRAININGS), "train")
        cells = (cell.replace("|", r"\|") for cell in (flag, meaning, names))
        lines[heading_of(commands)].append(f"| {' | '.join(cells)} |\n")
    header = "| flag | meaning | commands |\n|---|---|---|\n"
    return "".join(f"\n### {heading}\n\n{header}{''.join(own)}" for heading, own in lines.items())


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
