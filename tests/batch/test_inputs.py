"""Tables and folders as people save them."""

import csv
import datetime
import io
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gemmule
from gemmule.batch.rows import DataSet
from gemmule.batch.template import Template

CLEAN = 'id,text\n007,"Café, ""good"""\nb,"two\nlines; here"\n'
EXPECTED = [("007", 'Café, "good"'), ("b", "two\nlines; here")]


def read(folder, content, prompt="{text}", name="data.csv"):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(DataSet(path, prompt))


def pairs(rows):
    return [(row.id, row.fault or row.prompt) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        *(CLEAN.replace(',"', mark + '"').replace("id,", "id" + mark).replace('é; "', 'é, "') for mark in ";\t|"),
        *(top + CLEAN for top in ("Reviews of 2025, all shops\n\n", "Text, exported today\n,\n", "sep=,\n", "\n\n")),
        CLEAN.replace("id,text", ' ID , "Text"'),
        CLEAN.replace("\nb,", "\n\n,\n  \nid,text\n b ,").rstrip() + ",,",
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert pairs(read(tmp_path, content)) == EXPECTED


@given(
    texts=st.lists(st.text("ab é漢,;\t|\"'\n{}", max_size=12).map("a{}".format), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    with_ids=st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter, with_ids):
    table = [("Id", "Text"), *enumerate(texts, 1)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(row[not with_ids :] for row in table)
    rows = read(tmp_path_factory.getbasetemp(), file.getvalue())
    assert [(int(row.id), row.prompt) for row in rows] == table[1:]


@given(content=st.binary(max_size=30) | st.text('{}[]":,\n1a\0', max_size=30).map(str.encode), name=st.booleans())
def test_any_bytes_give_rows_or_a_clear_error(tmp_path_factory, content, name):
    try:
        rows = read(tmp_path_factory.getbasetemp(), b"text\n" * name + content)
    except gemmule.PromptError as error:
        assert "data.csv" in str(error)
    else:
        assert all(row.fault or row.prompt for row in rows)


def test_a_bad_row_spoils_no_other(tmp_path):
    rows = read(tmp_path, 'id,text\n1,a, b\n2,"x" y\n3\n4,\n5,ééé\n6,caf'.encode() + b"\xe9\n7,fine")
    causes = ["line 2: It has 3 cells", "closing quote", "no value for 'text'", "empty", "ééé", "café", "fine"]
    assert [cause in text for cause, (_, text) in zip(causes, pairs(rows), strict=True)] == [True] * 7


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,review\n1,a\n", "no column 'text'. Its columns are: id, review"),
        ("text,Text\na,b\n", "two columns named 'text'"),
        ('id,text\n1,"open\n2,b\n', "quote on line 2 is not closed"),
        ('id,text\n1,"open\n2,"b"\n', "quote on line 2 is not closed"),
        ("id,text\n1,a\n1,b\n", "line 3: the id '1' is used twice"),
        ('[\n {"text": "a"}\n]', "JSON array"),
        ('{\n "text": "a"\n}', "line 1: It is not valid JSON"),
        (b"PK\x03\x04\0", "spreadsheet"),
        (b"PAR1 cut off", "damaged Parquet"),
        ("id,text\n1,a".encode("utf-16")[:-1], "cut off"),
        ("id,text\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_what_is_ambiguous_names_its_cause(tmp_path, content, cause):
    with pytest.raises(gemmule.PromptError, match=cause):
        read(tmp_path, content)


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    assert len(read(tmp_path, "text\n" + "a" * 200_000)[0].prompt) == 200_000
    monkeypatch.setattr("gemmule.batch.text_tables.MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(gemmule.PromptError, match="over 1,000 characters"):
        read(tmp_path, "text\n" + "a" * 2000)


def test_json_lines_keep_the_type_of_each_id(tmp_path):
    ids = ["1", '"1"', "2.5", '{"a": [1]}', "false", "null"]
    lines = [f'{{"ID": {each}, "Prompt": "p\u2028"}}\r\n\r\n' for each in ids] + ["{broken\n", "3\n", "[" * 10**5]
    rows = read(tmp_path, "".join(lines).encode("utf-8-sig"), None, name="data.txt")
    assert [repr(row.id) for row in rows] == ["1", "'1'", "2.5", "{'a': [1]}", "False", "6", "7", "8", "9"]
    assert [row.prompt for row in rows] == ["p\u2028"] * 6 + [""] * 3
    assert "must be text" in read(tmp_path, '{"prompt": [1]}', None)[0].fault
    assert "line 13: It is not valid JSON" in rows[6].fault
    assert [row.id for row in read(tmp_path, '{"text": "a"}\n{"id": 1, "text": "b"}')] == ["row 1", 1]


def test_parquet(tmp_path):
    images = [{"bytes": b"\xff\xd8\0", "path": "x"}, {"bytes": None, "path": "b.png"}, None]
    days = [datetime.date(2025, 1, day) for day in (1, 2, 3)]
    pq.write_table(pa.table({"Id": days, "n": [1.5, 2, float("nan")], "image": images}), tmp_path / "t")
    first, second, third = DataSet(tmp_path / "t", "{N}!")
    assert (first.id, first.prompt, first.images) == ("2025-01-01", "1.5!", (b"\xff\xd8\0",))
    assert second.images == (str(tmp_path / "b.png"),)
    assert "row 3: It has no value for 'N'" in third.fault


def test_bytes_in_a_cell_must_be_text(tmp_path):
    pq.write_table(pa.table({"prompt": ["é".encode(), b"\xff\xd8"]}), tmp_path / "t")
    text, binary = DataSet(tmp_path / "t", None)
    assert text.prompt == "é" and "not text" in binary.fault


def test_a_folder(tmp_path, caplog):
    for name in ("b.JPG", "a/c d.png", ".thumbs/x.png", "._b.JPG", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert pairs(DataSet(tmp_path, "is it {name}?")) == [("b.JPG", "is it b?"), ("a/c d.png", "is it c d?")]
    assert caplog.text.count("notes.txt") == 1
    with pytest.raises(gemmule.OptionError, match="needs --prompt"):
        DataSet(tmp_path, None)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(gemmule.PromptError, match="pipe"):
        DataSet(tmp_path / "pipe", None)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{ My Text } {n}", "{n} [1, true]"),
        ('Say {"a": {"b": 1}} or {} for {n}', 'Say {"a": {"b": 1}} or {} for [1, true]'),
        ('{{n}} {{"a": {n}}}', '{n} {"a": [1, true]}'),
    ],
)
def test_templates_leave_json_and_cells_alone(template, expected):
    assert Template(template).fill({"my text": "{n}", "n": [1, True]}) == expected
