"""Label tables as people really save them."""

import pytest

from folders import tables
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
        (b"file;class\na.png;x", "has file, class"),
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
