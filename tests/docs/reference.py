"""Write the tables of docs/reference.md from the declarations: `python -m tests.docs.reference`."""

import typer

from replay.cli.commands import app
from replay.cli.flags import format_default
from replay.scenario import Scenario, format_flag
from simulator.users.world import World
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference.md"
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def format_table(headers, rows):
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |" for row in [headers, *rows]
    ]
    return "\n".join([lines[0], "|" + "---|" * len(headers), *lines[1:]])


def format_settings(model):
    """Return a Markdown table for each group of the fields of `model`."""
    groups = {}
    for name, field in model.model_fields.items():
        default_text = format_default(field.default)
        bounds = [
            f"{sign} {getattr(limit, key):,}"
            for limit in field.metadata
            for key, sign in _BOUNDS.items()
            if hasattr(limit, key)
        ]
        row = [
            f"`{format_flag(name)}`",
            f"`{default_text}`" if default_text else "",
            ", ".join(bounds),
            field.description,
        ]
        groups.setdefault(field.json_schema_extra["group"], []).append(row)
    return "\n\n".join(format_table([group, "default", "range", "meaning"], rows) for group, rows in groups.items())


def build_flag_rows(commands, is_included):
    """Return a row for each flag that is not a setting, with the commands that accept it."""
    commands_by_flag = {}
    for name, command in commands.items():
        setting_names = [*Scenario.model_fields, *(World.model_fields if name in ("simulate", "generate") else ())]
        for option in command.params:
            if option.name not in setting_names and is_included(option):
                default = f" Default: {option.default}." if option.show_default else ""
                usage = f"{option.opts[0]} {option.metavar or ''}".strip()
                commands_by_flag.setdefault((f"`{usage}`", option.help + default), []).append(name)
    return [[usage, ", ".join(names), description] for (usage, description), names in commands_by_flag.items()]


def build_tables():
    commands = typer.main.get_command(app).commands
    log_rows = build_flag_rows(commands, lambda option: option.rich_help_panel == "Log")
    return {
        "commands": format_table(
            ["command", "what it does"], [[f"`{name}`", command.help] for name, command in commands.items()]
        ),
        "flags": format_table(
            ["flag", "of", "meaning"], build_flag_rows(commands, lambda option: option.rich_help_panel != "Log")
        ),
        "log": format_table(["flag", "meaning"], [[usage, description] for usage, _, description in log_rows]),
        "scenario": format_settings(Scenario),
        "world": format_settings(World),
    }


def render_reference():
    text = PAGE.read_text(encoding="utf-8")
    for name, table in build_tables().items():
        before, marker, rest = text.partition(f"<!-- generated: {name} -->")
        text = f"{before}{marker}\n\n{table}\n\n{rest[rest.index('<!-- end -->') :]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(render_reference(), encoding="utf-8")
