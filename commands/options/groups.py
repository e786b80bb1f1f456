"""Add a group of options to a command, and pass their values to it as one parameter."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any

from typer import Option

Command = Callable[..., None]


def create_text_option(metavar: str, help_text: str) -> object:
    """Return the annotation of an optional string option, for `create_option_group`."""
    return Annotated[str | None, Option(metavar=metavar, help=help_text)]


def create_option_group(
    parameter: str, options: Mapping[str, object], create_value: Callable[..., object]
) -> Callable[[Command], Command]:
    """Return a decorator that replaces `parameter` with `options`, passed to `create_value`."""

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(*arguments: Any, **keywords: Any) -> None:
            group = create_value(**{name: keywords.pop(name) for name in options})
            command(*arguments, **keywords, **{parameter: group})

        signature = inspect.signature(command)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
            for name, option in options.items()
        ]
        parameters = [
            item
            for existing in signature.parameters.values()
            for item in (added if existing.name == parameter else [existing])
        ]
        run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {item.name: item.annotation for item in parameters}
        return run_command

    return decorate_command
