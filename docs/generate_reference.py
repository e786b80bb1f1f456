"""Print docs/reference.md, from the program's own help and its table of methods."""

from typer.main import get_command

from mlat.attacks.registry import get_attack, list_attacks
from mlat.commands.main import app

WIDTH = 100


def format_help_pages(command, name, parent=None):
    context = command.make_context(
        name, [], parent, resilient_parsing=True, terminal_width=WIDTH, max_content_width=WIDTH
    )
    if parent is None or not hasattr(command, "commands"):
        yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from format_help_pages(subcommand, subcommand_name, context)


def format_method_table():
    yield "## Methods\n\n| `--method` | Norms, with the default `--eps` | `--steps` |"
    yield "|---|---|---|"
    for spec in map(get_attack, list_attacks()):
        norms = ", ".join(
            f"{norm} {eps:g}" if eps else norm for norm, eps in spec.default_eps.items()
        )
        limit = (
            f"`--queries` {spec.default_queries}" if spec.is_query_attack else spec.default_steps
        )
        if spec.small_budget_steps:
            limit = f"{limit}; {spec.small_budget_steps} below the default `--eps`"
        if spec.annealed_steps:
            limit = f"{limit}, and up to {spec.annealed_steps} more on failures"
        yield f"| `{spec.name}` | {norms} | {limit} |"


def format_reference():
    title = "# Command reference\n\n`make reference` writes this page from `mlat --help`."
    return "\n\n".join(
        [title, *format_help_pages(get_command(app), "mlat"), "\n".join(format_method_table())]
    )


if __name__ == "__main__":
    print(format_reference())
