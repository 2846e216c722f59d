"""The ``pyg-dense`` command: argument handling and printing.

Each command imports torch and the library inside its function, so that ``--help`` is fast.
"""

import typer

from pyg_dense.cli.check import check
from pyg_dense.cli.evaluate import evaluate
from pyg_dense.cli.export import export
from pyg_dense.cli.predict import predict
from pyg_dense.cli.train import TrainOptions, train
from pyg_dense.config.command import build_command
from pyg_dense.errors import report_refusals

app = typer.Typer(
    help="Train, evaluate and apply CurveNet and DRNet on point clouds and meshes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("train")(build_command(train, TrainOptions, train.__doc__))
app.command("evaluate")(report_refusals(evaluate))
app.command("predict")(report_refusals(predict))
app.command("export")(report_refusals(export))
app.command("check")(report_refusals(check))
