from dataclasses import dataclass
from typing import Annotated

from typer import Option

from pyg_dense.config.literals import Published, TaskName
from pyg_dense.config.options import Options


@dataclass(frozen=True)
class TrainOptions(Options):
    network: Annotated[str | None, Option(help="curvenet, the default, or drnet.")] = None
    task: Annotated[TaskName | None, Option(help="Default: what the data suggest.")] = None
    init: Annotated[
        str | None, Option(help="Fine-tune this model: a shipped name, a file or a run directory.")
    ] = None
    download: Annotated[Published | None, Option(help="The data set to fetch if --data is new or empty.")] = (
        None
    )


def train(options: TrainOptions) -> None:
    """Train a model on a data directory, or on the built-in shapes."""
    from pyg_dense.io import load_model
    from pyg_dense.train import Run
    from pyg_dense.train.networks import adapt_model, create_network

    if options.init and options.network:
        raise ValueError("--init brings its own network: leave out --network")
    run = Run(options, "train")
    options, model = run.options, run.stored_model
    initial_card = load_model(options.init).card if options.init and model is None else None
    data = run.load_data(options.task, options.download, initial_card)
    if model is None and options.init:
        model = run.build_model(adapt_model, options.init, data)
    elif model is None:
        model = run.build_model(create_network, options.network or "curvenet", data)
    run.fit(model, data, recipe="finetune" if options.init else None)
