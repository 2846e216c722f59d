"""Builds a typer command from a dataclass of options."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from pyg_dense.config.options import Options
from pyg_dense.errors import report_refusals


def build_command(
    callback: Callable[[Any], Any], options_class: type[Options], description: str | None
) -> Callable[..., None]:
    """A command with an option for each field of ``options_class``. ``callback`` gets an instance."""

    def command(**values: Any) -> None:
        callback(options_class(**values))

    parameters = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for field in fields(options_class)
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = description
    return report_refusals(command)
