import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyg_dense.io.formats import CloudFileError, read_cloud, read_labels

POINTS = [[289814.15, 4320978.61, -170.5], [2.0, 0.25, 3.0]]
A, B = "289814.15 4320978.61 -170.5", "2 0.25 3"
CLEAN = f"{A}\n{B}\n"
CSV = CLEAN.replace(" ", ",")


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, name="scan.txt", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_cloud(tmp_path / name, **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(" ", mark) for mark in (" ", ",", ", ", " , ", ";", "; ", "|", "\t", "\t\t", "   ")),
        *(CLEAN.replace(" ", mark).replace(".", ",") for mark in (" ", ";", "\t", "|")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", " \n\n")),
        CLEAN.rstrip(),
        CSV.replace("\n", ",\n"),
        f",,\n{CSV},,\n",
        '"289814,15","4320978,61","-170,5"\n"2","0,25","3"\n',
        f"Scan 7 of the yard, 12 March 2024\n\n{CLEAN}",
        f"Survey,,\nX,Y,Z\nm,m,m\n{CSV}",
        f"Exported as x y z\n{CLEAN}",
        f"2\n{CLEAN}",
        f"1\n{A}\n1\n{B}\n",
        f"//X,Y,Z\n2\n{CLEAN}",
        f"# x y z in metres\n{A}\n# moved the tripod\n{B}\n",
        f"X (m) Y (m) Z (m)\n{CLEAN}",
        "name;Z;y;X\nold oak;-170,5;4320978,61;289814,15\n;3;0,25;2\n",
        "Id\tNorthing\tEasting\tElevation\tNote\nP1\t4320978.61\t289814.15\t-170.5\t\nP2\t0.25\t2\t3\ta b\n",
        f"Scan 12 2024\n{CLEAN}",
        f"#origin 0 0 0 m east\n#1.5 2 3\n{CLEAN}",
        f"{A} # tripod, moved 2 m\n{B}// last\n".replace("//", " //"),
        CSV.replace("\n", "#checked\n", 1),
        "name,x,y,z\n#1,289814.15,4320978.61,-170.5\n#2,2,0.25,3\n",
        ",0,1,2\n0,289814.15,4320978.61,-170.5\n5,2,0.25,3\n",
        f" 0 1 2\n0 {A}\n1 {B}\n",
        ",x,y,z\n0,289814.15,4320978.61,-170.5\n1,2,0.25,3\n",
    ],
)
def test_format_variants_match_the_reference(read_text, text):
    assert read_text(text).pos.tolist() == POINTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read_text, encoding):
    assert read_text(f"Höhenmodell\n{CLEAN}", encoding=encoding).pos.tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5,2,25,3,0\n-4,5,5,5,6,75\n", "decimal marks or separators"),
        ("x,y,z\n1,5,2,25,3,0\n", "names 3 columns, but rows have 6"),
        ("1,234;2.5;3\n", "may group thousands"),
        ("1.234,5;2;3\n", "'1.234,5' is not a plain number"),
        ("id,a,b,c\n7,1.5,2,3\n", "may be a header"),
        ("id,x,y\n7,1.5,2\n", "may be a header"),
        ("x,y,z,X\n1,2,3,4\n", "two columns are named"),
        ("1 5.5 6.5 7.5\n2 5.1 6.1 7.1\n3 5.2 6.2 7.2\n", "point number"),
        (f"3\n{CLEAN}", "truncated"),
        (f"1\n{CLEAN}", "declares only 1"),
        (f"{CLEAN}4 5", "data row 3"),
        (f"1 2 oops\n{CLEAN}", "'oops' is not"),
        (f"{CSV}#DIV/0!,5,6\n", "'#DIV/0!' is not"),
        (f"0.5,error,error\n{CSV}", "'error' is not"),
        (f"error,0.5,2\n{CSV}", "'error' is not"),
        (f"about 0.5,1,2\n{CSV}", "'about 0.5' is not"),
        (f"0,1,2\n{CSV}", "column numbers"),
        ("0,1,2,label\n0.5,1.5,2.5,7\n", "column numbers"),
        (f"01 05 2024\n{CLEAN}", "a date"),
        (f"2024 11 30\n{CLEAN}", "a date"),
        ("name,x,y,z\nP1,1,2,3\n#2,4,5,6\n", "comment or a named point"),
        ("name,x,y,z\n#1,1,2,3\nold oak,4,5,6\n", "comment or a named point"),
        ("#1 1.5 2 3\n2 4.5 5 6\n", "comment or a named point"),
        ("#1 1.5 2 3\n#2 4.5 5 6\n", "'#1' is not"),
        ("name,x,y,z\nP1,,,\nP2,1,2,3\n", "note or a point"),
        ("x,y,z,label\n1,2,3,4.0\n1,2,3,-1\n1,2,3,?\n", "data row 3, column 'label'"),
        ("x,y,z,label\n1,2,3,4\n1,2,3,4\n1,2,3,0.5\n", "0.5 is not an integer"),
        ("x,y,z,label,scalar_label\n1,2,3,4,5\n", "different labels"),
        ("ncols 3\nnrows 2\ncellsize 1\n1 2 3\n4 5 6\n", "raster"),
        (f"0.5-,1.5-,2\n{CSV}", "'0.5-' is not"),
        ("1 234,5\t2,5\t3,5\n", "'1 234,5' is not"),
        ("name,x,y,z\nP1,1,2,3\nTotal,1,2,3\n", "may be a summary"),
        ("1 2\n3 4\n", "three columns"),
        ("x,y,z\n", "no rows"),
        ("1,2,3\n" + CSV * 5, "column numbers"),
        ("12 30 45\n" + CLEAN * 5, "a date"),
        ("name,x,y,z\nP1,1,2,3\n#A.2,4,5,6\n", "comment or a named point"),
        ("3 0.5 1.5 7 20 1\n8 2.5 0.5 9 30 1\n9 1.5 3.5 8 10 2\n", "point number"),
    ],
)
def test_ambiguous_tables_are_rejected(read_text, text, cause):
    with pytest.raises(CloudFileError, match=cause):
        read_text(text)


def test_first_point_may_be_the_origin(read_text):
    assert len(read_text("0 0 0\n" + CLEAN * 5).pos) == 11


def test_named_attributes(read_text):
    data = read_text("Class,blue,green,red,NZ,NY,NX,z,y,x\n4,0,51,255,0,-1,0,3,2,1\n")
    assert data.pos.tolist() == [[1, 2, 3]]
    assert data.normal.tolist() == [[0, -1, 0]]
    np.testing.assert_allclose(data.color, [[1, 0.2, 0]])
    assert data.y.tolist() == [4]


@pytest.mark.parametrize(
    "text", ["x,y,z,name,label\n1,2,3,#A1,4\n", "x y z hex semantic_label\n1 2 3 #ff0000 4\n"]
)
def test_cell_that_starts_with_a_hash_is_not_a_comment(read_text, text):
    assert read_text(text).y.tolist() == [4]


def test_classes_in_words_are_omitted(read_text):
    assert read_text("x,y,z,class\n1,2,3,tree\n").keys() == ["pos"]


@pytest.mark.parametrize(
    ("name", "extras", "expected"),
    [
        ("a.txt", "0.6 0 -0.8 12", {"normal": [0.6, 0, -0.8]}),
        ("a.txt", "255 51 0", {"color": [1, 0.2, 0]}),
        ("a.txt", "255 51 0 255", {"color": [1, 0.2, 0]}),
        ("a.txt", "255 51 0 0.6 0 -0.8", {"color": [1, 0.2, 0], "normal": [0.6, 0, -0.8]}),
        ("a.pts", "9 255 51 0", {"color": [1, 0.2, 0]}),
        ("a.txt", "9 255 51 0", {}),
        ("a.txt", "0.5 -7 300", {}),
        ("a.txt", "12", {}),
    ],
)
def test_unnamed_columns_are_assigned_only_if_unambiguous(read_text, name, extras, expected):
    data = read_text(f"{A} {extras}\n", name)
    assert set(data.keys()) == {"pos", *expected}
    for key, values in expected.items():
        np.testing.assert_allclose(data[key], [values], rtol=1e-6)


def test_label_column(read_text):
    assert read_text(f"{A} 0 0 1 12.000000\n", label_column=-1).y.tolist() == [12]
    assert read_text(f"x y z label Truth\n{A} 1 2\n", label_column="truth").y.tolist() == [2]
    for column, cause in [(4, "has 4 columns"), ("part", "unnamed"), (0, "not an integer")]:
        with pytest.raises(CloudFileError, match=cause):
            read_text(f"{A} 1\n", label_column=column)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), min_size=1, max_size=5),
    st.sampled_from([(" ", "."), (",", "."), (";", ","), ("\t", ","), (" ", ",")]),
)
def test_float64_round_trip(tmp_path_factory, points, marks):
    path = tmp_path_factory.getbasetemp() / "doubles.xyz"
    path.write_text("\n".join(marks[0].join(repr(v).replace(".", marks[1]) for v in row) for row in points))
    assert read_cloud(path).pos.tolist() == [list(row) for row in points]


def test_read_labels(tmp_path):
    (tmp_path / "a.seg").write_bytes(b"\xef\xbb\xbf3\r\n-1\r\n\r\n2.0")
    np.save(tmp_path / "a.npy", np.array([3, -1, 2], np.int8))
    assert read_labels(tmp_path / "a.seg").tolist() == read_labels(tmp_path / "a.npy").tolist() == [3, -1, 2]


@pytest.mark.parametrize("text", ["1\n2.5\n", "1 2\n3 4\n", "1,0\n", "1\nwing\n", "\n", "inf\n"])
def test_invalid_label_files_are_rejected(tmp_path, text):
    (tmp_path / "a.seg").write_text(text)
    with pytest.raises(CloudFileError, match=r"a\.seg"):
        read_labels(tmp_path / "a.seg")


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("missing", ["", "nan", "NA", "#N/A", "-nan(ind)", "1.#QNAN", "null"])
def test_missing_cells_keep_their_rows(read_text, separator, missing):
    rows = [["1.5", "2", "3", missing], ["4", missing, "6", "7"], ["8", "9", "1", "0"]]
    text = "".join(separator.join(row) + "\n" for row in rows)
    header = separator.join(["x", "y", "z", "label\n"])
    for data in (read_text(header + text), read_text(text, label_column=-1)):
        np.testing.assert_array_equal(data.pos, [[1.5, 2, 3], [4, np.nan, 6], [8, 9, 1]])
        assert data.y.tolist() == [-1, 7, 0]


def test_first_row_of_missing_values_is_a_point(read_text):
    np.testing.assert_array_equal(read_text(f"NA NA NA\n{CLEAN}").pos, [[np.nan] * 3, *POINTS])
    np.testing.assert_array_equal(read_text(f"x,y,z\n2,,\n{CSV}").pos, [[2, np.nan, np.nan], *POINTS])


def test_comment_after_the_header(read_text):
    assert read_text("x y z label # in metres\n1 2 3 4\n").y.tolist() == [4]


def test_missing_labels_in_a_label_file(tmp_path):
    (tmp_path / "a.label").write_text('3\nnan\n""\n#N/A\n2\n')
    assert read_labels(tmp_path / "a.label").tolist() == [3, -1, -1, -1, 2]


def format_rows(rows):
    return "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows)


@pytest.mark.parametrize("ids", [range(12), range(5, 41, 3), [7, 3, 9, 1, 20, 4, 8, 15, 2, 6, 11, 5]])
@pytest.mark.parametrize("extras", [[], [4], [0, 0, 1], [255, 9, 0]])
def test_point_id_column_is_rejected(read_text, ids, extras):
    rows = np.column_stack([ids, np.random.default_rng(0).normal(size=(12, 3)), np.tile(extras, (12, 1))])
    with pytest.raises(CloudFileError, match="point number"):
        read_text(format_rows(rows), label_column=-1 if len(extras) == 1 else None)


def test_integer_coordinates_are_not_point_ids(read_text):
    random = np.random.default_rng(0)
    grid = np.column_stack([*np.indices((4, 4)).reshape(2, -1), *random.random((2, 16)).round(2)])
    voxels = random.integers(0, 9999, (30, 4))
    for rows in (grid, voxels):
        assert read_text(format_rows(rows)).pos.tolist() == rows[:, :3].tolist()
    with pytest.raises(CloudFileError, match="point number"):
        read_text(format_rows(np.column_stack([np.arange(30) * 2, voxels[:, :3]])))


@pytest.mark.parametrize("point_count", [5, 16, 1000])
def test_transposed_table_is_rejected(read_text, point_count):
    with pytest.raises(CloudFileError, match="transpose"):
        read_text(format_rows(np.random.default_rng(0).normal(size=(3, point_count))))


def test_scan_attributes(read_text):
    data = read_text("//X Y Z Intensity Return_Number NumberOfReturns Withheld\n1 2 3 0.5 1 2 1\n", "a.asc")
    assert data.intensity.tolist() == [0.5] and data.return_numbers.tolist() == [[1, 2]]
    assert data.withheld.tolist() == [True] and "y" not in data
    assert read_text(f"1\n{A} -1613 52 70 64\n", "a.pts").intensity.tolist() == [-1613]
