import struct

import pytest
import torch
import trimesh

from pyg_dense.io.formats import read_cloud, write_ply

POS = torch.tensor([[665187.522077, 5648349.895035, 241.7], [0.1, 0, 0], [0, 1e-300, 1]], dtype=torch.float64)


def test_round_trip(tmp_path):
    color = torch.tensor([[255, 0, 51], [1, 2, 3], [0, 0, 0]]) / 255
    label, face = torch.tensor([-1, 0, 2**31 - 1]), torch.tensor([[0, 2], [1, 1], [2, 0]])
    write_ply(tmp_path / "a.ply", POS, color=color, normal=torch.eye(3), label=label, face=face)
    data = read_cloud(tmp_path / "a.ply")
    assert torch.equal(data.pos, POS) and torch.equal(data.y, label) and torch.equal(data.face, face)
    assert torch.equal(data.normal, torch.eye(3))
    torch.testing.assert_close(data.color, color)

    mesh = trimesh.load(tmp_path / "a.ply", process=False)
    assert mesh.vertices.tolist() == POS.tolist() and mesh.faces.tolist() == face.T.tolist()
    assert mesh.visual.vertex_colors[0, :3].tolist() == [255, 0, 51]


def test_positions_only(tmp_path):
    write_ply(tmp_path / "a.ply", torch.ones(1, 3, dtype=torch.bfloat16, requires_grad=True))
    data = read_cloud(tmp_path / "a.ply")
    assert data.keys() == ["pos"] and data.pos.tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    "options",
    [
        {"label": torch.tensor([0, 1])},
        {"label": torch.tensor([0, 1, 2**31])},
        {"label": torch.tensor([0, 1, 0.5])},
        {"color": torch.full((3, 3), 255.0)},
        {"face": torch.tensor([[0], [1], [3]])},
    ],
)
def test_values_that_would_not_read_back_are_rejected(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        write_ply(tmp_path / "a.ply", POS, **options)
    assert not list(tmp_path.iterdir())


def test_labels_are_stored_under_both_names(tmp_path):
    write_ply(tmp_path / "a.ply", POS, label=torch.tensor([4, -1, 2]))
    assert b"property int label\nproperty int scalar_label\n" in (tmp_path / "a.ply").read_bytes()
    for name in ("label", "scalar_label"):
        assert read_cloud(tmp_path / "a.ply", label_column=name).y.tolist() == [4, -1, 2]


@pytest.mark.parametrize(("declaration", "code"), [("int label", "i"), ("float scalar_label", "f")])
def test_either_label_property_suffices(tmp_path, declaration, code):
    """Version 0.1.0 wrote the first, and CloudCompare writes the second."""
    properties = "".join(f"property {p}\n" for p in ("double x", "double y", "double z", declaration))
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex 1\n{properties}end_header\n"
    (tmp_path / "a.ply").write_bytes(header.encode() + struct.pack(f"<3d{code}", 1, 2, 3, 7))
    assert read_cloud(tmp_path / "a.ply").y.tolist() == [7]
