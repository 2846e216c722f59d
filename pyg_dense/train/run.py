"""A training run, from its options to its results."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning_fabric.loggers import TensorBoardLogger
from torch import nn
from torch_geometric.data import Data

from pyg_dense import plot
from pyg_dense.config.literals import Published, TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import Options, get_settings, parse_model_args, restore_settings
from pyg_dense.datasets import (
    BUILT_IN,
    Splits,
)
from pyg_dense.datasets.scans.synthetic import BUILT_IN_SCANS
from pyg_dense.datasets.splits import split_train_validation
from pyg_dense.io.model_file import load_model
from pyg_dense.nn.models.base import PointModel
from pyg_dense.ops.backend import select_backend, set_backend
from pyg_dense.ops.compile_notice import announce_compilation
from pyg_dense.tasks import Report, create_task
from pyg_dense.train.devices import call_on_rank_zero, choose_precision, create_fabric
from pyg_dense.train.evaluation import create_runner, evaluate, format_metrics, pack_held_out
from pyg_dense.train.loop import TrainingLoop
from pyg_dense.train.networks import call_with_model_args, is_capturable
from pyg_dense.train.packed import PackedClouds
from pyg_dense.train.pictures import plot_run
from pyg_dense.train.recipe_options import resolve_augmentation, resolve_recipe
from pyg_dense.train.recipes import Recipe
from pyg_dense.train.run_data import load_new_splits, load_resumed_splits
from pyg_dense.train.run_directory import RunDirectory, RunRecord
from pyg_dense.train.run_writer import RunWriter
from pyg_dense.train.scan_crops import ScanCrops
from pyg_dense.train.step import TrainingStep

Model = TypeVar("Model", bound=nn.Module)


class Run:
    """Starts the processes, resolves the options, and seeds torch. Build the model after it.

    Attributes:
        options: The given options, or on ``resume`` the stored ones.
        directory: The run directory. Without ``out``, ``fit`` chooses it, and it is ``None`` until then.
    """

    def __init__(self, options: Options, name: str = "run") -> None:
        if options.resume and options.overwrite:
            raise ValueError("choose one of --resume and --overwrite")
        set_backend(options.backend)
        self.name = name
        self.options: Any = options
        self.directory = None if options.out is None else RunDirectory(Path(options.out))
        self._has_used_model_args = self._has_fitted = False
        self.fabric = create_fabric(options.device, options.devices)
        self.fabric.launch()
        self.directory, self._stored_record = call_on_rank_zero(self.fabric, self._inspect_directory)
        if self._stored_record is not None:
            self.options = restore_settings(options, self._stored_record.settings)
        if self.fabric.is_global_zero:
            announce_compilation(self.fabric.device)
        torch.manual_seed(self.options.seed)

    @functools.cached_property
    def stored_model(self) -> PointModel | None:
        """A resumed run's model, if its file is readable. ``fit`` takes the weights from the checkpoint."""
        if self.directory is not None and self._stored_record is not None:
            with contextlib.suppress(FileNotFoundError, ValueError):
                return load_model(self.directory.path.resolve())
        return None

    def load_data(
        self, task: TaskName | None, published: Published | None = None, initial_card: ModelCard | None = None
    ) -> Splits:
        """The data at ``--data``; without it ``published`` from ``data/``, or the built-in shapes.

        To fine-tune a model, give its card as ``initial_card``: the clouds are rotated to its up axis. A
        resumed run gets the files and splits that it started with.
        """
        default_path = Path("data", published) if published else None
        is_new = self._stored_record is None
        if self.options.data is None and is_new and default_path and any(default_path.glob("[!.]*")):
            self.options = replace(self.options, data=default_path)
        if self.options.data is None:
            hint = f"For {published or 'real data'}, pass --data {default_path or 'DIRECTORY'}"
            hint += ": a new directory gets the download" if published not in (None, "ScanObjectNN") else ""
            name = BUILT_IN_SCANS if self.options.scans else BUILT_IN
            self.fabric.print(
                f"Using the {name}, so the scores say nothing about real data. {hint}.",
                flush=True,
            )
        with self.fabric.rank_zero_first(local=True):
            if self._stored_record is None:
                data = load_new_splits(self.options, task, published, initial_card)
            else:
                card = getattr(self.stored_model, "card", None)
                data = load_resumed_splits(self.options, self._stored_record, card, task, initial_card)
        if data.description is not None:
            self.fabric.print(data.description.format_summary(), flush=True)
            for line in data.description.format_skipped():
                self.fabric.print(line, file=sys.stderr)
        return data

    def build_model(self, constructor: Callable[..., Model], /, *args: Any, **kwargs: Any) -> Model:
        """``constructor(*args, **kwargs)``, with each ``--model-arg`` as a further or replaced keyword.

        If the run is resumed and its model file has that class, this is the stored model, so that a later
        default cannot change it.
        """
        self._has_used_model_args = True
        if type(self.stored_model) is constructor:
            return self.stored_model  # type: ignore[return-value]
        model_args = parse_model_args(self.options.model_arg)
        return call_with_model_args(functools.partial(constructor, *args, **kwargs), model_args)

    def fit(
        self,
        model: nn.Module,
        data: Splits,
        augment: Callable[[Data], Data] | None = None,
        recipe: str | Recipe | None = None,
    ) -> dict[str, Any]:
        """Trains, evaluates, fills the run directory, and returns the content of ``metrics.json``.

        ``augment`` replaces the recipe's augmentations, and gets whole batches on the device. Options
        override both it and ``recipe``. A resumed run uses its stored recipe.
        """
        options, fabric, stored = self.options, self.fabric, self._stored_record
        if options.model_arg and not self._has_used_model_args and stored is None:
            raise ValueError("--model-arg has no effect unless the script calls run.build_model")
        if stored is not None:
            self._require_same_labels(stored, data.card.labels)
        recipe = resolve_recipe(recipe, options, model, data, stored)
        stored_precision = stored.precision if stored and options.precision == "auto" else None
        record = RunRecord(
            get_settings(options),
            recipe,
            choose_precision(stored_precision or options.precision, fabric.device),
            data.card.labels,
            None if data.description is None else data.description.to_dict(),
        )
        restrict_parts = recipe.restrict_parts or data.card.restrict_parts
        card = replace(data.card, restrict_parts=restrict_parts, notes={"dataset": data.name})
        task = create_task(card)
        task.check_votes(options.votes)

        train_split, validation_split = data.train, data.validation
        if options.validation and validation_split is None:
            train_split, validation_split = split_train_validation(data.train, options.validation)
        train_clouds = (ScanCrops if card.scan else PackedClouds)(train_split, card, fabric.device)
        test_clouds = pack_held_out(data.test, card, fabric.device)
        model.to(fabric.device)
        model.card = card  # type: ignore[assignment]
        capture = options.cuda_graph and is_capturable(model)
        runner = create_runner(model)  # One for the run, so that each validation replays the same graphs.
        runner.enabled &= capture
        evaluate_on = functools.partial(evaluate, model, card=card, runner=runner)
        validate = None
        if validation_split is not None:
            validate = functools.partial(evaluate_on, pack_held_out(validation_split, card, fabric.device))
        step = TrainingStep(
            model, recipe.build_optimizer(model), task, recipe, record.precision == "bf16", capture
        )
        augment = resolve_augmentation(augment, options, recipe, model, card, max(train_clouds.clouds.sizes))
        loop = TrainingLoop(fabric, step, train_clouds, augment, validate, options.seed)
        backend = select_backend(torch.zeros(0, 3, device=fabric.device))
        with self._lock_directory() as directory:
            self._restore_checkpoint(loop, directory)
            writer = RunWriter(directory, record, loop, stored is not None) if fabric.is_global_zero else None
            self._has_fitted = True
            if options.tensorboard:
                fabric.loggers.append(TensorBoardLogger(directory.path, "tensorboard", version=""))
            unit = "crops an epoch" if card.scan else "clouds"
            fabric.print(
                f"Training {type(model).__name__} on {len(train_clouds)} {unit} of {data.name} "
                f"({fabric.device.type}, {backend}).",
                flush=True,
            )
            loop.train_epochs(lambda: writer.write_epoch() if writer else None)

            report, results = self._evaluate(functools.partial(evaluate_on, test_clouds), data, loop)
            results |= {"num_training_clouds": len(train_split), "backend": backend}
            card.notes |= report.metrics
            if writer is not None:
                writer.write_results(results)
                directory.write_picture("history.png", plot.plot_history(loop.history, data.name))
                for name, figure in plot_run(model, test_clouds, task, report, data.name):
                    directory.write_picture(name, figure)
                print(f"The model, metrics and pictures are in {directory.path}")
            for logger in fabric.loggers:
                logger.finalize("success")
        fabric.barrier()
        return results

    def _inspect_directory(self) -> tuple[RunDirectory | None, RunRecord | None]:
        """The directory, and a resumed run's record. It refuses before the data load, and writes nothing."""
        if self.options.resume:
            directory = self.directory or RunDirectory.find_latest(self.name)
            directory.require_resumable()
            return directory, directory.read_record()
        if self.directory and self.directory.holds_run() and not (self.options.overwrite or self._has_fitted):
            raise FileExistsError(
                f"{self.directory.path} already holds a run: continue it with --resume, "
                "replace it with --overwrite, or choose another --out"
            )
        return self.directory, None

    @contextlib.contextmanager
    def _lock_directory(self) -> Iterator[RunDirectory]:
        with contextlib.ExitStack() as stack:

            def acquire_lock() -> Path:
                directory = self.directory or RunDirectory.lock_unused(self.name)
                stack.callback(directory.unlock)
                directory.lock()
                # Another run may have used the directory while the data loaded.
                if self._inspect_directory()[1] != self._stored_record and not self._has_fitted:
                    raise ValueError(f"another run has changed {directory.path} since this one started")
                return directory.path

            self.directory = RunDirectory(call_on_rank_zero(self.fabric, acquire_lock))
            yield self.directory

    def _require_same_labels(self, stored: RunRecord, labels: list[str]) -> None:
        expected = stored.labels
        if expected is None and self.stored_model is not None:
            expected = self.stored_model.card.labels
        if expected not in (None, labels):
            raise ValueError(f"the run was started with the labels {expected}, but the data have {labels}")

    def _restore_checkpoint(self, loop: TrainingLoop, directory: RunDirectory) -> None:
        if self.options.resume and (checkpoint := call_on_rank_zero(self.fabric, directory.read_checkpoint)):
            try:
                loop.load_state_dict(checkpoint)
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"the checkpoint in {directory.path} is of another model: {str(error)[:200]}"
                ) from error
            self.fabric.print(f"Resuming after epoch {len(loop.history)}.")

    def _evaluate(
        self, evaluate_test: Callable[..., Report], data: Splits, loop: TrainingLoop
    ) -> tuple[Report, dict[str, Any]]:
        """Prints the scores on the held-out split, and returns them with the entries of ``metrics.json``."""
        options, epoch, report = self.options, loop.selected_epoch, evaluate_test()
        self.fabric.print(
            f"{data.name}, {len(data.test)} {data.held_out} clouds, epoch {epoch}: {format_metrics(report)}"
        )
        results: dict[str, Any] = {"dataset": data.name, "split": data.held_out, "task": data.card.task}
        results |= report.metrics
        if options.votes > 1:
            voted = evaluate_test(votes=options.votes, seed=options.seed)
            results |= {"votes": options.votes, "voted": voted.metrics}
            self.fabric.print(f"With {options.votes} votes: {format_metrics(voted)}")
        return report, results | {
            "epoch": epoch,
            "selected_on": "last epoch" if loop.best is None else "validation",
            "clouds": len(data.test),
            "skipped_files": len(data.skipped),
            "seed": options.seed,
            "training_seconds": sum(row["seconds"] for row in loop.history),
        }
