import pytest

from hmstunet.data.labels import read_labels
from hmstunet.errors import InputError

POINTS = [[12.5, 30.25], [1204.75, 8.0]]


def read(tmp_path, text, **options):
    (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return {
        labels.marks.photo: labels.points.tolist()
        for labels in read_labels(tmp_path / "a.csv", **options)
    }


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n12.5,30.25\n1204.75,8\n",
        "12.5,30.25\n1204.75,8",
        "12.5, 30.25\r\n1204.75, 8\r\n",
        "\ufeffx,y\r12.5,30.25\r1204.75,8\r",
        "x;y\n12,5;30,25\n1204,75;8\n",
        "12,5;30,25\n1.204,75;8\n",
        "12,5 30,25\n1204,75 8\n",
        'x,y\n"12,5","30,25"\n"1204,75",8\n',
        'x,y\n12.5,30.25\n"1,204.75",8\n',
        "12.5\t30.25\n1204.75\t8\n",
        "   12.5    30.25\n 1204.75     8\n",
        "Y,X\n30.25,12.5\n8,1204.75\n",
        "x (px),y (px)\n12.5,30.25\n1204.75,8\n",
        " ,Area,Mean,X,Y,XM\n1,0,81,12.500,30.250,3\n2,0,7,1204.750,8.000,3\n",
        " \tLabel\tX\tY\n1\ta.jpg\t12,500\t30,250\n2\ta.jpg\t1204,750\t8,000\n",
        "Heads at the gate,,\n,,\nx,y,note\n12.5,30.25,\n\n,,\n1204.75,8,hat\n",
        "Heads as x, y\nx,y\n12.5,30.25\n1204.75,8\n",
        "Head positions\n12.5 30.25\n1204.75 8\n",
        "sep=;\n;x;y\n;12.5;30.25\n;1204.75;8\n",
        "# y x\n3.025e+01 1.25e+01\n# 1 1\n8.0e+00 1.20475e+03\n",
        "x,y\n12.5,30.25\nx,y\n1204.75,8\n",
        'x,y,note\n12.5,30.25,"two\nlines"\n1204.75,8,\n',
        "camera,x,y\nHD,12.5,30.25\nSD,1204.75,8\n",
        "zone,x,y\nTotal,12.5,30.25\nTotal,1204.75,8\n",
        "x,y,label\n12.5,30.25,head\n5,5,car\n1204.75,8,Head\n",
        "Café\nx,y\n12.5,30.25\n1204.75,8\n".encode("cp1252"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == {"": POINTS}


@pytest.mark.parametrize("text", ["", "\n", "\ufeff", "x,y\n", ",,\n" * 9, "# nobody here\n"])
def test_an_empty_table_means_no_people(tmp_path, text):
    assert read(tmp_path, text) == {"": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,12,30\n2,40,8\n", "line 1: has 3 numbers"),
        ("x,y\n12,5,30,25\n", "line 2: has 4 cells, not 2"),
        ("row,col\n30,12\n", "line 1: cannot tell x from y"),
        ("# row col\n30 12\n", "line 1: cannot tell x from y"),
        ("x;y\n12;30\n1,204;8\n", "line 3: '1,204' could have a decimal mark or a thousands"),
        ("x;y\n12,5;30\n4.5;8\n", "line 3: '4.5' is not a number with ','"),
        ("x,y\n12,30\n#DIV/0!,8\n", "line 3: expected a coordinate, got '#DIV/0!'"),
        ("x,y\n12,30\nnan,8\n", "line 3: expected a coordinate, got 'nan'"),
        ("NaN 20\n40 8\n", "line 1: expected a coordinate, got 'NaN'"),
        ("Gate\n#N/A,20\n40,8\n", "line 2: expected a coordinate, got '#N/A'"),
        ("abc 20\n40 8\n", "line 1: expected a coordinate, got 'abc'"),
        ("x,y,note\n1,2,\n3,4,\n4,6,Total\n", "line 4: looks like a total row"),
        ("12,\n40,8\n", "line 1: expected a coordinate, got ''"),
        ("id x y size\n1 12 30\n", "line 2: has 3 cells, not 4"),
        (" ,Label,X,Y\n1,,12,30\n2,Mean,12,30\n", "line 3: looks like a mean row"),
        ("x,y,x\n1,2,3\n", "line 1: has more than one x or y column"),
        ("1,2\nx,y\n3,4\n", "line 2: the header comes after some points"),
        ('x,y,note\n1,2,"open\n3,4,\n', "unexpected end of data"),
        ("just some words\n", "found no points"),
        ("x,y\n1,2\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=r"a\.csv") as error:
        read(tmp_path, text)
    assert message in str(error.value)


@pytest.mark.parametrize("header", ["", "File name,X,Y\n"])
def test_one_table_for_all_photos(tmp_path, header):
    text = header + "a b.jpg,1,2\n#2.jpg,3,4\na b.jpg,5,6\nempty.jpg,,\n"
    expected = {"a b.jpg": [[1, 2], [5, 6]], "#2.jpg": [[3, 4]], "empty.jpg": []}
    assert read(tmp_path, text, by_photo=True) == expected
