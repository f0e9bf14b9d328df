"""Label tables as people really save them."""

import pytest

from folders import dataset, tables
from support.errors import Refusal


@pytest.mark.parametrize(
    "text",
    [
        'path,label,group\na/1.png,é,7\nb 2.png,"x, y",\n',
        "\ufeff Label ;PATH;Group;\r\né;a\\1.png;7;\r\n;;;\r\n\r\nx, y;b 2.png\r\n",
        "Lab, 27\n\nnote\tpath\tlabel\tgroup\n\t./a/1.png\té \t7\n\tb 2.png\tx, y\t\n\tc.png\tNA\n",
        "sep=|\npath|label|group\n{}/a/1.png|é|7\nb 2.png|x, y|\na/1.png|é|7",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tables_as_spreadsheets_save_them(tmp_path, text, encoding):
    text = text.lstrip("\ufeff") if encoding == "utf-16" else text
    (tmp_path / "t.csv").write_bytes(text.format(tmp_path).encode(encoding))
    read = [
        (entry.path, entry.name, entry.group) for entry in tables.read_table(tmp_path / "t.csv")
    ]
    assert read == [(tmp_path / "a/1.png", "é", "7"), (tmp_path / "b 2.png", "x, y", "")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"photo;kind\na.png;x", "line 1 has 'photo;kind'"),
        (b"image,age\na.png,7", "needs a column label, and has image, age"),
        (b"image_name,diagnosis,target\na,nevus,0", "could be the column diagnosis or target"),
        (b"Image Index,Finding Labels\na.png,Mass|Nodule", "several labels, 'Mass.Nodule'"),
        (b'path,label\na.png,x\nb.png,y\nc.png,"x, y"', "several labels"),
        (b"filename,cat,dog\na.png,1,1\nb.png,0,1", "several labels"),
        (b"file,a,b,c\na.png,1,,0\nb.png,0,1,0\nc.png,0,0,?", "line 4 .* under c: write 0 or 1"),
        (b"path,label\n\xe9.png,x", "line 2 .* not UTF-8"),
        (b"path,label\na.png,x\na.png,y", "line 3 .* second label"),
        (b"path,label,split\na.png,x,fold1", "train, val or test"),
        (b"path,label,kept\na.png,x,maybe", "yes, no or remove"),
        (b'path,label\na.png,"x\nb.png,y\n', "quotes"),
        (b"path,label\na.png,x, y\n", "more cells"),
        (b"path,label\n", "no row"),
    ],
)
def test_tables_that_are_refused(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        tables.read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "labels", "group"),
    [
        ("lesion_id,image_id,dx,dx_type,age\nL1,a,nv,histo,5\nL1,b,mel,histo,5", "nv mel", "l1"),
        ("image,MEL,NV,UNK\na,0.0,1.0,0.0\nb,1.0,0.0,0.0\nc,0.0,0.0,0.0", "NV MEL", ""),
        ("Image Index,Finding Labels,Patient ID\na.jpg,Mass,7\nb.jpg,Edema,7", "Mass Edema", "7"),
        ("Filename,Label,Species\na.jpg,0,Lantana\nb.jpg,1,Parkinsonia", "0 1", ""),
        ("filename, cat, dog\npart 1/a.jpg, 1, 0\npart 2/b.jpg, 0, 1", "cat dog", ""),
        ("part 1/a.jpg 3\r\n\r\npart 2/b.jpg\t-1\npart 2/b.jpg  4\n", "3 4", ""),
        ("id,label\na,1\nb,1.0\nc,-1\nd,NA\n,2", "1 1", ""),
        ("id,label\na,1\nb,-1", "1 -1", ""),
        ("id,label\na,1.1\nb,1.10", "1.1 1.10", ""),
    ],
)
def test_tables_as_they_are_published(tmp_path, text, labels, group):
    images = [tmp_path / "images/part 1/a.jpg", tmp_path / "images/part 2/b.jpg"]
    for path in *images, tmp_path / "masks/a.png":
        path.parent.mkdir(parents=True)
        path.touch()
    (tmp_path / "t.csv").write_text(text)
    read = [(e.path, e.name, e.group) for e in dataset.read_entries(tmp_path / "t.csv")]
    assert read == list(zip(images, labels.split(), [group] * 2, strict=True))


def test_a_name_that_two_files_have_is_refused_and_so_is_one_that_none_has(tmp_path):
    for name in "x/a.png", "y/a.png":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text("path,label\na,cat")
    with pytest.raises(Refusal, match=r"x/a.png or .*y/a.png"):
        tables.read_table(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text("path,label\nold/b.png,cat\nold/c.png,dog")
    with pytest.raises(OSError, match=r"none of the 2 files was found, such as \S*old/b.png: a"):
        dataset.load_files(tmp_path / "t.csv", tmp_path, 8, 3, None, False)


def test_a_spreadsheets_number_is_the_known_class_but_a_folders_is_not(tmp_path):
    (tmp_path / "t.csv").write_text("path,label\na.png,1.1\nb.png,2")
    assert [e.name for e in dataset.read_entries(tmp_path / "t.csv", ["1.10", "02"])] == [
        "1.10",
        "02",
    ]
    (tmp_path / "1.1").mkdir()
    (tmp_path / "1.1/a.png").touch()
    assert [entry.name for entry in dataset.read_entries(tmp_path, ["1.10"])] == ["1.1"]
