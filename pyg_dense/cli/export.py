import logging
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    model: Annotated[str, Argument(help="A run directory, a model file, or the name of a shipped model.")],
    out: Annotated[Path | None, Option(help="The .onnx file. Default: the model's name, here.")] = None,
    num_points: Annotated[int | None, Option(min=1, help="Points in a cloud. Default: the card's.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Clouds in a batch.")] = 1,
) -> None:
    """Write a model as one ONNX file, with its labels and preprocessing, and check it in ONNX Runtime."""
    from pyg_dense.io import load_model
    from pyg_dense.predict.export import export_onnx

    network = load_model(model)
    if out is None:
        out = Path(Path(model).resolve().name.removesuffix(".safetensors") + ".onnx")
        if out.exists():
            raise FileExistsError(f"{out} exists: name it with --out to replace it, or name another file")
    elif out.suffix.lower() != ".onnx":
        raise ValueError(f"--out must end in .onnx, but is {out}")
    out.parent.mkdir(parents=True, exist_ok=True)
    print("Exporting, which takes a minute or two.", file=sys.stderr)
    for name in ("torch.onnx", "onnxscript"):  # They warn about their own internals and about torchvision.
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        error = export_onnx(network, out, num_points, batch_size)
    print(f"Wrote {out}. In ONNX Runtime, its outputs differ from the model's by a relative {error:.1e}.")
