"""Writes small data sets in the layouts of the published ones."""

import json

import h5py
import numpy as np
import trimesh


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def table(rows, separator=" "):
    return "".join(separator.join(f"{value:.13g}" for value in row) + "\n" for row in rows)


def modelnet(raw, classes=("chair", "table"), counts=(("train", 3), ("test", 2))):
    """Boxes that are the longer, the later their class."""
    for label, name in enumerate(classes):
        for split, count in counts:
            for number in range(count):
                mesh = trimesh.creation.box((1 + 4 * label, 1, 1 + number / 10))
                write(raw / name / split / f"{name}_{number:04}.off", mesh.export(file_type="off"))
    return raw


def shapenet(raw):
    """Two airplanes and two chairs in each split, with their first two parts."""
    random = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        names = []
        for synset, first_part in (("02691156", 0), ("03001627", 12)):
            for number in range(2):
                pos = random.normal(size=(90, 3))
                normal = pos / np.linalg.norm(pos, axis=1, keepdims=True)
                write(
                    raw / synset / f"{split}{number}.txt",
                    table(np.c_[pos, normal, first_part + (pos[:, 1] > 0)]),
                )
                names.append(f"shape_data/{synset}/{split}{number}")
        write(raw / "train_test_split" / f"shuffled_{split}_file_list.json", json.dumps(names))
    return raw


def hdf5(path, clouds=6, points=40, classes=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["data"] = np.random.default_rng(clouds).normal(size=(clouds, points, 3)).astype(np.float32)
        file["label"] = np.arange(clouds) % classes
    return path


def scans(directory, count=5, points=60):
    """Survey files whose ``class`` is 2 on the ground and 6 above it."""
    random = np.random.default_rng(0)
    for number in range(count):
        pos = random.random((points, 3))
        rows = np.c_[pos + np.array([500_000, 4_000_000, 0]), np.where(pos[:, 2] > 0.5, 6, 2)]
        write(directory / f"scan{number}.csv", "x,y,z,class\n" + table(rows, ","))
    return directory
