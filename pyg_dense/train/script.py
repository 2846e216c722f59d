"""Gives a training function its command line."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from pyg_dense.config.command import build_command
from pyg_dense.config.options import Options
from pyg_dense.train.run import Run


def script(main: Callable[[Run], Any], options_class: type[Options] = Options) -> None:
    """Calls ``main`` with the ``Run`` that the command line describes. ``options_class`` may add options."""

    def call_main(options: Options) -> None:
        main(Run(options, Path(sys.argv[0]).stem))

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(build_command(call_main, options_class, main.__doc__))
    app()
