"""Scans and commands at a size that tests can afford."""

import json

import laspy
import numpy as np
from typer.testing import CliRunner

from pyg_dense.cli import app

TRAIN_ARGUMENTS = ["--crop-size", 256, "--model-arg", "channels=8", "--model-arg", "k=6", "--device", "cpu"]


def invoke(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def predict_files(model, output_directory, *arguments):
    """The outputs of ``pyg-dense predict``, in the order of the inputs."""
    result = invoke("predict", *arguments, "--model", model, "--out", output_directory, "--json")
    return [laspy.read(json.loads(line)["output"]) for line in result.stdout.splitlines()]


def write_rows(las, rows, path):
    laspy.LasData(las.header, las.points[rows].copy()).write(path)
    return path


def rewrite(las, path, point_format=6, crs=None, units=(1, 1, 1)):
    """The points of ``las`` in another point format, coordinate system and unit."""
    header = laspy.LasHeader(version="1.4" if point_format >= 6 else "1.2", point_format=point_format)
    header.scales, header.offsets = las.header.scales / units, las.header.offsets / units
    if crs is not None:
        header.add_crs(crs)
    copy = laspy.LasData(header)
    for name in ("X", "Y", "Z", "intensity", "return_number", "number_of_returns", "classification"):
        copy[name] = np.array(las[name])
    copy.write(path)
    return copy
