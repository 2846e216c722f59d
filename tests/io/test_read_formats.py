import json
import struct
import sys

import laspy
import numpy as np
import pytest
import torch
import trimesh

from pyg_dense.io.formats import CLOUD_SUFFIXES, CloudFileError, errors, read_cloud, read_labels

POS = np.array([[665187.522, 5648349.895, 241.767], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1]])
ROWS = [" ".join(map(str, row)) for row in POS]
VERTICES = "\n".join(ROWS) + "\n"
POLYGONS = [[0, 1, 2, 3], [0, 1, 4], [0, 1, 2, 3, 4]]
FACES = "4 0 1 2 3\n3 0 1 4\n5 0 1 2 3 4"
TRIANGLES = [[0, 1, 2], [0, 2, 3], [0, 1, 4], [0, 1, 2], [0, 2, 3], [0, 3, 4]]


def build_ply_header(encoding, scalar_type):
    return (
        f"ply\nformat {encoding} 1.0\ncomment TextureFile é.png\nelement vertex 5\n"
        + "".join(f"property {scalar_type} {axis}\n" for axis in "xyz")
        + "element face 3\nproperty list uchar int vertex_indices\nend_header\n"
    ).encode("latin-1")


def build_binary_ply(order):
    faces = b"".join(struct.pack(f"{order}B{len(p)}i", len(p), *p) for p in POLYGONS)
    encoding = "binary_big_endian" if order == ">" else "binary_little_endian"
    return build_ply_header(encoding, "double") + POS.astype(f"{order}f8").tobytes() + faces


MESHES = {
    "text.ply": build_ply_header("ascii", "float") + (VERTICES + FACES).encode(),
    "little.ply": build_binary_ply("<"),
    "big.PLY": build_binary_ply(">"),
    "plain.off": f"OFF # a comment\n5 3 0\n{VERTICES}\n{FACES}".encode(),
    "glued.off": f"OFF5 3 0\n{VERTICES}{FACES}".encode(),
    "mesh.obj": (
        "mtllib absent.mtl\n"
        + "".join(f"v {row}\n" for row in ROWS[:4])
        + f"f -4/1 -3/1 -2/1 -1/1\nv {ROWS[4]}\nusemtl b\nf 1 2 \\\n -1\nf 1 2 3 4 5"
    ).encode(),
}


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def assert_rejected(path, cause):
    with pytest.raises(CloudFileError, match=cause) as error:
        read_cloud(path)
    assert str(error.value).startswith(f"{path}: ") and "\n" not in str(error.value)


@pytest.mark.parametrize("name", MESHES)
def test_meshes_keep_exact_vertices_and_every_polygon(tmp_path, name):
    data = read_cloud(write_file(tmp_path, name, MESHES[name]))
    assert data.pos.dtype == torch.float64 and data.pos.tolist() == POS.tolist()
    assert data.face.dtype == torch.int64 and data.face.T.tolist() == TRIANGLES


@pytest.mark.parametrize("name", [name for name in MESHES if name != "mesh.obj"])
@pytest.mark.parametrize("removed_bytes", [2, 12, 70])
def test_truncated_meshes(tmp_path, name, removed_bytes):
    assert_rejected(write_file(tmp_path, name, MESHES[name][:-removed_bytes]), "truncated")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.off", "CNOFF\n1 0 0\n1 2 3 0 -1 0 255 51 0 255\n"),
        ("a.obj", "v 1 2 3 1 0.2 0\nvn 0 -1 0\n"),
        ("b.obj", "v 1 2 3 1 0.2 0\nvn 1 0 0\nvn 0 -1 0\nf 1//2 1//2 1//-1\n"),
        (
            "a.ply",
            "ply\nformat ascii 1.0\nelement vertex 1\n"
            + "".join(f"property float {name}\n" for name in ("x", "y", "z", "nx", "ny", "nz"))
            + "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))
            + "end_header\n1 2 3 0 -1 0 255 51 0\n",
        ),
    ],
)
def test_normals_and_colors(tmp_path, name, text):
    data = read_cloud(write_file(tmp_path, name, text))
    assert data.normal.dtype == data.color.dtype == torch.float32
    assert data.normal.tolist() == [[0, -1, 0]]
    np.testing.assert_allclose(data.color, [[1, 0.2, 0]])


@pytest.mark.parametrize("file_type", ["stl", "stl_ascii"])
def test_stl(tmp_path, file_type):
    box = trimesh.creation.box()
    content = box.export(file_type=file_type)
    data = read_cloud(write_file(tmp_path, "box.stl", content))
    assert data.pos[data.face.T].tolist() == box.triangles.tolist()
    assert data.normal[::3].tolist() == box.face_normals.tolist()
    assert_rejected(write_file(tmp_path, "truncated.stl", content[:-60]), "truncated")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd(tmp_path, encoding):
    pypcd4 = pytest.importorskip("pypcd4")
    pos = np.tile([[np.nan] * 3, [1.5, 2, 3]], (50, 1))
    columns = [*pos.T, np.full(100, 0xFF3300), np.arange(100)]
    types = [np.float32] * 3 + [np.uint32] * 2
    path = tmp_path / "a.pcd"
    cloud = pypcd4.PointCloud.from_points(columns, ("x", "y", "z", "rgb", "label"), types)
    cloud.save(path, pypcd4.Encoding(encoding))
    data = read_cloud(path)
    np.testing.assert_array_equal(data.pos, pos)
    np.testing.assert_allclose(data.color, [[1, 0.2, 0]] * 100)
    assert data.y.tolist() == list(range(100))
    assert_rejected(write_file(tmp_path, "truncated.pcd", path.read_bytes()[:-40]), "truncated")
    assert_rejected(
        write_file(tmp_path, "more.pcd", path.read_bytes().replace(b"POINTS 100", b"POINTS 999")), "declares"
    )


def test_text_pcd_keeps_its_digits_and_float_packed_color(tmp_path):
    pytest.importorskip("pypcd4")
    packed = struct.unpack("<f", bytes([0, 51, 255, 0]))[0]
    header = "VERSION .5\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH 1\nPOINTS 1\n"
    data = read_cloud(write_file(tmp_path, "a.pcd", f"{header}DATA ascii\n{ROWS[0]} {packed} \n"))
    assert data.pos.tolist() == POS[:1].tolist()
    np.testing.assert_allclose(data.color, [[1, 0.2, 0]])


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_las(tmp_path, name):
    las = laspy.create(point_format=3, file_version="1.2")
    las.header.scales, las.header.offsets = np.full(3, 0.001), np.array([3e5, 4e6, 0])
    pos = POS[0] + np.arange(5)[:, None]
    las.x, las.y, las.z = pos.T
    las.red, las.classification, las.user_data = [65535] * 5, [2, 2, 6, 5, 1], [9] * 5
    las.write(tmp_path / name)
    data = read_cloud(tmp_path / name)
    np.testing.assert_allclose(data.pos, pos, rtol=0, atol=1e-8)
    assert data.color.tolist() == [[1, 0, 0]] * 5 and data.y.tolist() == [2, 2, 6, 5, 1]
    assert read_cloud(tmp_path / name, label_column="user_data").y.tolist() == [9] * 5

    raw = (tmp_path / name).read_bytes()
    assert_rejected(write_file(tmp_path, name, raw[:-30]), "truncated")
    if name == "a.laz":
        assert_rejected(write_file(tmp_path, name, raw[:-30] + b"\xff" * 30), "chunk table")
        item_size = struct.pack("<3H", 6, 20, 2)  # The type, size and version of the first compressed item.
        assert_rejected(
            write_file(tmp_path, name, raw.replace(item_size, struct.pack("<3H", 6, 99, 2))), "record"
        )
    for offset, count in [(107, 1000), (107, 2**32 - 1), (100, 2**32 - 1)]:  # Points, then header records.
        assert_rejected(
            write_file(tmp_path, name, raw[:offset] + struct.pack("<I", count) + raw[offset + 4 :]),
            "declares",
        )


def test_npy(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.column_stack([POS, np.arange(5)]))
    data = read_cloud(path, label_column=3)
    assert data.pos.tolist() == POS.tolist() and data.y.tolist() == [0, 1, 2, 3, 4]
    assert_rejected(write_file(tmp_path, "truncated.npy", path.read_bytes()[:-8]), "truncated")
    np.save(path, np.rec.fromarrays(POS.T[::-1], names="z,y,x"))
    assert read_cloud(path).pos.tolist() == POS.tolist()
    for array, cause in [
        (np.array([{}]), "pickled"),
        (np.zeros((3, 100)), "transpose"),
        (np.zeros((2, 5, 3)), "shape"),
        (np.zeros((0, 3)), "no points"),
    ]:
        np.save(path, array)
        assert_rejected(path, cause)


@pytest.mark.parametrize("suffix", sorted(CLOUD_SUFFIXES))
def test_empty_and_foreign_files_are_rejected(tmp_path, suffix):
    assert_rejected(write_file(tmp_path, f"empty{suffix}", b""), "empty")
    assert_rejected(
        write_file(tmp_path, f"page{suffix}", "<html>\n404 Not Found\n</html>\n"),
        "not|no rows|requires|KITTI",
    )
    assert_rejected(write_file(tmp_path, f"noise{suffix}", np.random.default_rng(0).bytes(5000)), None)


def test_invalid_paths_and_limits(tmp_path, monkeypatch):
    assert_rejected(tmp_path / "absent.ply", "no such file")
    assert_rejected(tmp_path, "directory")
    assert_rejected(write_file(tmp_path, "a.docx", "1 2 3"), "unknown file type")
    assert_rejected(write_file(tmp_path, "a.off", f"OFF\n5 1 0\n{VERTICES}3 0 1 5"), "vertex index 5")
    assert_rejected(
        write_file(tmp_path, "a.ply", MESHES["little.ply"].replace(b"vertex 5", b"vertex 40000000")),
        "declares",
    )
    monkeypatch.setitem(sys.modules, "pye57", None)
    assert_rejected(write_file(tmp_path, "a.e57", "ASTM-E57"), r'requires pye57: pip install "\.\[formats\]"')
    monkeypatch.setattr(errors, "MAX_FILE_BYTES", 4)
    assert_rejected(write_file(tmp_path, "a.xyz", "1 2 3"), "size limit")


def test_real_files(real_data):
    pytest.importorskip("pypcd4")
    for name, expected in json.loads((real_data / "files" / "expected.json").read_text()).items():
        data = read_cloud(real_data / "files" / name)
        assert len(data.pos) == expected["num_points"], name
        # The reference readers round text to its declared float32; `read_cloud` keeps the printed digits.
        rtol = 1e-7 if expected.get("encoding") == "ascii" else 0
        box = [data.pos.amin(0).tolist(), data.pos.amax(0).tolist()]
        np.testing.assert_allclose(
            box, [expected["bbox_min"], expected["bbox_max"]], rtol, 1e-9, err_msg=name
        )
        assert (data.face.shape[1] if "face" in data else None) == expected.get("num_triangles"), name


def build_text_ply(properties, rows, trailer=""):
    lines = [f"property {prop}" for prop in ("float x", "float y", "float z", *properties)]
    header = ["ply", "format ascii 1.0", f"element vertex {len(rows)}", *lines, *trailer.splitlines()]
    return "\n".join([*header, "end_header", *rows, ""])


def build_pcd(rows, count_line="COUNT 1 1 1 1\n", encoding="ascii"):
    header = f"# .PCD\nFIELDS x y z label\nSIZE 4 4 4 4\nTYPE F F F F\n{count_line}WIDTH 2\nPOINTS 2\n"
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
    return f"{header}DATA {encoding}\n".encode() + (
        text if encoding == "ascii" else np.float32(rows).tobytes()
    )


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_ply_with_undeclared_points_is_rejected(tmp_path, encoding):
    header = build_text_ply([], ROWS[:4]).replace("ascii", encoding).split("end_header")[0] + "end_header\n"
    body = VERTICES.encode() if encoding == "ascii" else np.float32(POS).tobytes()
    assert_rejected(write_file(tmp_path, "a.ply", header.encode() + body), "declares only")
    padded = header.replace("vertex 4", "vertex 5").encode() + body + b"\r\n"
    assert len(read_cloud(write_file(tmp_path, "a.ply", padded)).pos) == 5


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_pcd_with_undeclared_points_is_rejected(tmp_path, encoding):
    pytest.importorskip("pypcd4")
    assert_rejected(write_file(tmp_path, "a.pcd", build_pcd([[1, 2, 3, 4]] * 3, encoding=encoding)), "only")


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(
    ("point_format", "point_count"), [(0, 1), (1, 20), (3, 50_010), (6, 20), (7, 50_010)]
)
def test_las_with_undeclared_points_is_rejected(tmp_path, name, point_format, point_count):
    las = laspy.create(point_format=point_format)
    las.x, las.y, las.z = np.random.default_rng(0).uniform(1, 100, (3, point_count))
    if point_format >= 6:
        las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("test", 1, "", b"extended record" * 9)])
    las.write(tmp_path / name)
    assert len(read_cloud(tmp_path / name).pos) == point_count
    raw, (offset, code) = (tmp_path / name).read_bytes(), (247, "<Q") if point_format >= 6 else (107, "<I")
    for declared in (point_count - 1, point_count // 2, 0):
        content = raw[:offset] + struct.pack(code, declared) + raw[offset + struct.calcsize(code) :]
        assert_rejected(write_file(tmp_path, name, content), "declares only")


@pytest.mark.parametrize("point_format", [1, 6])
def test_las_withheld_intensity_and_returns(tmp_path, point_format):
    las, path = laspy.create(point_format=point_format), tmp_path / "a.las"
    las.x, las.y, las.z = np.eye(3)
    las.classification, las.intensity = [2, 6, 5], [7, 8, 65535]
    las.return_number, las.number_of_returns = [1, 2, 1], [2, 2, 1]
    las.write(path)
    assert "withheld" not in read_cloud(path)
    las.withheld = [0, 1, 0]
    las.write(path)
    data = read_cloud(path)
    assert data.pos.tolist() == np.eye(3).tolist() and data.y.tolist() == [2, -1, 5]
    assert data.withheld.dtype == torch.bool and data.withheld.tolist() == [False, True, False]
    assert data.intensity.tolist() == [7, 8, 65535] and data.return_numbers.tolist() == [
        [1, 2],
        [2, 2],
        [1, 1],
    ]
    assert read_cloud(path, label_column="user_data").y.tolist() == [0, -1, 0]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("300", "not a valid uint8"),
        ("-1", "not a valid uint8"),
        ("0.5", "not a valid uint8"),
        ("1 2", "more values"),
    ],
)
def test_text_ply_values_must_match_the_header(tmp_path, value, cause):
    content = build_text_ply(["uchar label"], [f"1 2 3 {value}"] * 2)
    assert_rejected(write_file(tmp_path, "a.ply", content), f"vertex row 1.*{cause}")


@pytest.mark.parametrize("label_type", ["float", "int"])
def test_ply_missing_values(tmp_path, label_type):
    rows = ["1 2 3 4 # checked", "-nan(ind) 1.#QNAN0 -1.#IND00 5", "4 5 6 nan"]
    data = read_cloud(write_file(tmp_path, "a.ply", build_text_ply([f"{label_type} label"], rows)))
    np.testing.assert_array_equal(data.pos, [[1, 2, 3], [np.nan] * 3, [4, 5, 6]])
    assert data.y.tolist() == [4, 5, -1]


def test_ply_triangle_strips(tmp_path):
    trailer = "element tristrips 2\nproperty list int int vertex_indices"
    content = build_text_ply([], ROWS, trailer) + "8 0 1 3 2 -1 0 1 4\n5 2 2 3 4 0\n"
    data = read_cloud(write_file(tmp_path, "a.ply", content))
    assert data.face.T.tolist() == [[0, 1, 3], [3, 1, 2], [0, 1, 4], [3, 2, 4], [3, 4, 0]]


@pytest.mark.parametrize("newline", [b"\r", b"\r\n"])
def test_line_endings(tmp_path, newline):
    data = read_cloud(write_file(tmp_path, "a.ply", MESHES["text.ply"].replace(b"\n", newline)))
    assert data.pos.tolist() == POS.tolist() and data.face.T.tolist() == TRIANGLES
    header = build_text_ply([], ["row"]).replace("ascii", "binary_little_endian").removesuffix("row\n")
    body = b"\n\0\x80?" * 3  # Its first byte is a line feed.
    data = read_cloud(write_file(tmp_path, "b.ply", header.encode().replace(b"\n", newline) + body))
    assert data.pos.tolist() == [np.frombuffer(body, "<f4").tolist()]
    pytest.importorskip("pypcd4")
    data = read_cloud(write_file(tmp_path, "a.pcd", build_pcd([[1, 2, 3, 4]] * 2).replace(b"\n", newline)))
    assert data.pos.tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
@pytest.mark.parametrize(
    ("count_line", "column_count"),
    [("", 4), ("COUNT 0 0 0 0\n", 4), ("COUNT 1 1 1 0\n", 4), ("COUNT 1 1 1 0\n", 3), ("COUNT 0\n", 4)],
)
def test_pcd_with_absent_or_zero_count(tmp_path, encoding, count_line, column_count):
    pytest.importorskip("pypcd4")
    rows = np.array([[1, 2, 3, 4], [5, 6, 7, np.nan]])[:, :column_count]
    data = read_cloud(write_file(tmp_path, "a.pcd", build_pcd(rows, count_line, encoding)))
    assert data.pos.tolist() == rows[:, :3].tolist()
    assert data.y.tolist() == [4, -1] if column_count == 4 else "y" not in data


def write_mesh(directory, suffix, pos, polygons):
    rows = [" ".join(map(str, row)) for row in pos]
    faces = [" ".join(map(str, [len(polygon), *polygon])) for polygon in polygons]
    if suffix == ".obj":
        faces = ["f " + " ".join(str(index + 1) for index in polygon) for polygon in polygons]
        content = "\n".join([*(f"v {row}" for row in rows), *faces])
    elif suffix == ".off":
        content = "\n".join([f"OFF\n{len(rows)} {len(faces)} 0", *rows, *faces])
    else:
        trailer = f"element face {len(faces)}\nproperty list uchar int vertex_indices"
        content = build_text_ply([], rows, trailer) + "\n".join(faces)
    return write_file(directory, f"mesh{suffix}", content)


@pytest.mark.parametrize("suffix", [".obj", ".off", ".ply"])
@pytest.mark.parametrize("direction", [1, -1])
def test_concave_polygons_are_covered_exactly(tmp_path, suffix, direction):
    u_shape = np.array([[0, 0], [3, 0], [3, 3], [2, 3], [2, 1], [1, 1], [1, 3], [0, 3]])
    basis = np.array([[0, 0.6, 0.8], [1, 0, 0]])
    polygons = [np.roll(np.arange(8), shift)[::direction] for shift in range(8)]
    data = read_cloud(write_mesh(tmp_path, suffix, u_shape @ basis + 1e6, polygons))
    first, second, third = data.pos[data.face].numpy()
    signed_areas = np.cross(second - first, third - first) @ np.cross(*basis) * direction / 2
    assert signed_areas.min() > -1e-6 and signed_areas.sum() == pytest.approx(8 * 7)


@pytest.mark.parametrize("suffix", [".obj", ".off", ".ply"])
def test_faces_that_are_no_surface_are_omitted(tmp_path, suffix):
    scan = np.random.default_rng(0).random((50, 3))
    data = read_cloud(write_mesh(tmp_path, suffix, scan, [[0, 1, 2]]))
    assert data.pos.tolist() == scan.tolist() and "face" not in data
    assert read_cloud(write_mesh(tmp_path, suffix, POS, [[3, 4], [0, 1, 2], [1]])).face.T.tolist() == [
        [0, 1, 2]
    ]
    assert "face" not in read_cloud(write_mesh(tmp_path, suffix, POS, [[3, 4]]))


@pytest.mark.parametrize(("outlier", "expected"), [(1.02, 1), (-0.02, 0)])
def test_float_colors_are_clipped(tmp_path, outlier, expected):
    rows = [f"1 2 3 0.5 0.25 {outlier}", "4 5 6 0.5 0.25 0.125"]
    for name, content in [
        ("a.ply", build_text_ply(["float red", "float green", "float blue"], rows)),
        ("a.obj", "".join(f"v {row}\n" for row in rows)),
        ("a.xyz", "\n".join(rows)),
    ]:
        colors = read_cloud(write_file(tmp_path, name, content)).color
        assert colors.tolist() == [[0.5, 0.25, expected], [0.5, 0.25, 0.125]]


@pytest.mark.parametrize("label_directory", ["velodyne", "labels"])
def test_kitti(tmp_path, label_directory):
    for directory in ("velodyne", "labels"):
        (tmp_path / directory).mkdir()
    records = np.float32([[1.5, -2, 3, 0.25], [4, 5, -6, 0]])
    path = write_file(tmp_path, "velodyne/0.bin", records.tobytes())
    data = read_cloud(path)
    assert data.pos.tolist() == records[:, :3].tolist() and data.intensity.tolist() == [0.25, 0]
    assert "y" not in data
    label_path = write_file(tmp_path / label_directory, "0.label", struct.pack("<4H", 252, 7, 40, 0))
    assert read_cloud(path).y.tolist() == read_labels(label_path).tolist() == [252, 40]
    label_path.write_bytes(struct.pack("<2H", 252, 7))
    assert_rejected(path, "0.label: has 1 labels for 2 points")


@pytest.mark.parametrize(("column_count", "dtype"), [(3, "f4"), (5, "f4"), (4, "f8"), (4, "i4")])
def test_bin_with_another_layout_is_rejected(tmp_path, column_count, dtype):
    records = np.random.default_rng(0).uniform(0, 50, (40, column_count)).astype(dtype)
    assert_rejected(write_file(tmp_path, "a.bin", records.tobytes()), "not a KITTI scan")


def test_npz(tmp_path):
    path, labels = tmp_path / "a.npz", [0, 1, -1, 3, 4]
    np.savez(path, POS)
    assert read_cloud(path).pos.tolist() == POS.tolist()
    for arrays in [
        {"points": POS, "labels": labels, "metadata": np.array({})},
        {"pos": POS, "y": np.array([[0], [1], [np.nan], [3], [4]])},
        {"z": POS[:, 2], "y": POS[:, 1], "x": POS[:, 0], "class": labels},
    ]:
        np.savez_compressed(path, **arrays)
        data = read_cloud(path)
        assert data.pos.tolist() == POS.tolist() and data.y.tolist() == labels
    np.savez(
        path, vertices=POS, faces=TRIANGLES, normals=-POS, rgb=np.full((5, 3), 255), truth=labels, label=3
    )
    data = read_cloud(path, label_column="truth")
    assert data.face.T.tolist() == TRIANGLES and data.y.tolist() == labels and data.color.eq(1).all()
    assert torch.equal(data.normal, -data.pos.float()) and "y" not in read_cloud(path)
    for arrays, cause in [
        ({"points": POS, "labels": labels[:4]}, "5 points, but 4 labels"),
        ({"points": POS, "vertices": POS}, "ambiguous"),
        ({"first": POS, "second": POS}, "no array of points among first, second"),
        ({"points": np.array([{}])}, "pickled"),
    ]:
        np.savez(path, **arrays)
        assert_rejected(path, cause)


def test_glb_applies_the_transform_of_each_instance(tmp_path):
    box, scene = trimesh.creation.box(), trimesh.Scene()
    box.visual.vertex_colors = [255, 0, 0, 255]
    scene.add_geometry(box, geom_name="box", transform=trimesh.transformations.translation_matrix([5, 0, 0]))
    scene.graph.update("mirrored", geometry="box", matrix=np.diag([-2.0, 1, 1, 1]))
    content = scene.export(file_type="glb", include_normals=True)
    data = read_cloud(write_file(tmp_path, "a.glb", content))
    expected = np.vstack([box.vertices + np.array([5, 0, 0]), box.vertices * [-2, 1, 1]])
    assert sorted(data.pos.tolist()) == sorted(expected.tolist())
    assert trimesh.Trimesh(data.pos, data.face.T).volume == pytest.approx(3)
    assert data.color.tolist() == [[1, 0, 0]] * 16 and data.normal.shape == (16, 3)
    assert_rejected(write_file(tmp_path, "a.glb", content[:-20]), "truncated")

    def require_draco(tree):
        tree["extensionsRequired"] = ["KHR_draco_mesh_compression"]

    assert_rejected(
        write_file(tmp_path, "a.glb", scene.export(file_type="glb", tree_postprocessor=require_draco)),
        "draco",
    )
    points = read_cloud(write_file(tmp_path, "a.glb", trimesh.PointCloud(POS[1:]).export(file_type="glb")))
    assert points.pos.tolist() == POS[1:].tolist() and "face" not in points


def test_e57_keeps_invalid_rows_and_applies_poses(tmp_path):
    pye57, path = pytest.importorskip("pye57"), tmp_path / "a.e57"
    fields = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), np.eye(3), strict=True))
    fields |= {f"color{name}": np.uint8([255, 0, 51]) for name in ("Red", "Green", "Blue")}
    fields |= {"intensity": np.float32([0.5, 0.25, 1]), "cartesianInvalidState": np.int8([0, 2, 0])}
    with pye57.E57(str(path), "w") as e57:
        e57.write_scan_raw(fields)
        e57.write_scan_raw(
            fields, rotation=np.array([1, 0, 0, 1]) / 2**0.5, translation=np.array([5e6, 0, 0])
        )
    data = read_cloud(path)
    expected = [[1, 0, 0], [np.nan] * 3, [0, 0, 1], [5e6, 1, 0], [np.nan] * 3, [5e6, 0, 1]]
    np.testing.assert_allclose(data.pos, expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(data.color[:, 0], [1, 0, 0.2] * 2)
    assert data.intensity.tolist() == [0.5, 0.25, 1] * 2
    raw = path.read_bytes()
    assert_rejected(write_file(tmp_path, "truncated.e57", raw[:-1024]), "truncated")
    assert_rejected(write_file(tmp_path, "corrupt.e57", raw[:100] + b"corrupt" + raw[107:]), "damaged")
    assert (tmp_path / "corrupt.e57").exists()
