"""Tables and folders as people save them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import unicodedata
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gemmule
from gemmule.batch.readers.records import ReadOptions
from gemmule.batch.rows import DataSet
from gemmule.batch.template import Template

CLEAN = 'id,text\n007,"Café, ""good"""\nb,"two\nlines; here"\n'
EXPECTED = [("007", 'Café, "good"'), ("b", "two\nlines; here")]


def read(folder, content, prompt="{text}", name="data.csv", **options):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(DataSet(path, prompt, ReadOptions(**options)))


def pairs(rows):
    return [(row.id, row.fault or row.prompt) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        *(CLEAN.replace(',"', mark + '"').replace("id,", "id" + mark).replace('é; "', 'é, "') for mark in ";\t|"),
        *(top + CLEAN for top in ("Reviews of 2025, all shops\n\n", "Text, exported today\n,\n", "sep=,\n", "\n\n")),
        *(top + CLEAN for top in ("Text,,\n", "Text\n")),
        f"```csv\n{CLEAN}```\n",
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("id,text", ' ID , "Text"'),
        CLEAN.replace("\nb,", "\n\n,\n  \nid,text\n b ,").rstrip() + ",,",
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert pairs(read(tmp_path, content)) == EXPECTED


@given(
    texts=st.lists(st.text("ab é漢,;\t|\"'\n{}", max_size=12).map("a{}b".format), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    with_ids=st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter, with_ids):
    table = [("Id", "Text"), *enumerate(texts, 1)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(row[not with_ids :] for row in table)
    try:
        rows = read(tmp_path_factory.getbasetemp(), file.getvalue())
    except gemmule.PromptError as error:  # each line of a cell may look like a row
        assert "Say which" in str(error)
        rows = read(tmp_path_factory.getbasetemp(), file.getvalue(), quotes=True)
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
    rows = read(tmp_path, 'id,text\n1,a, b\n2,"x" y\n3\n4,\n5,ééé\n6,café\n7,fine')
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
        ('id\ttext\n1\t"A start\n2\tAn end"\n', "lines 2 to 3 are one row if quotes .* --no-quotes"),
        ('id\ttext\n0\n1\t"A start\n2\tAn end"\n', "lines 3 to 4 are one row"),
        ("Our reviews\nid,review\n1,a\n", "Its columns are: id, review"),
        ('[\n {"text": "a"},\n]', "not valid JSON on line 3"),
        ('{"text": ["a", "b"], "id": [1]}', "differ in length"),
        ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists of rows: train, test"),
        ("[" * 10**4, "nested too deeply"),
        (b"PK\x03\x04\0", "damaged or cut-off archive"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or cut-off archive"),
        (b"\xd0\xcf\x11\xe0 cut off", "workbook that cannot be read"),
        (b"PAR1 cut off", "damaged Parquet"),
        ("id,text\n1,a".encode("utf-16")[:-1], "cut off"),
        ("<html><table><tr><td>text", "is HTML or XML"),
        ('["a", "b"]\n["c", "d"]', "more content after its first array"),
        ('[{"text": "a"} {"text": "b"}]', "Expecting ','"),
        ('[{"text": "a"},', "not valid JSON"),
        ("[{}, {}]", "they have no columns"),
        ("id,text\n", "no rows"),
        ("", "no rows"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_ambiguous_names_its_cause(tmp_path, content, cause):
    with pytest.raises(gemmule.PromptError, match=cause):
        read(tmp_path, content)


def test_a_title_that_is_a_columns_name_is_no_header(tmp_path, caplog):
    rows = read(tmp_path, "Feedback,,\nname,Feedback,date\nAnn,good,1\nBob,Feedback,2\n", "{feedback}")
    assert pairs(rows) == [(1, "good"), (2, "Feedback")]
    assert "the header is on line 2" in caplog.text
    assert pairs(read(tmp_path, "text\nhello, text\nbye\n")) == [(1, "hello, text"), (2, "bye")]


def test_empty_cells_of_the_prompt_are_told(tmp_path, caplog):
    content = "id,text,n\na, fine ,1\nTotal,,1\n"
    assert pairs(read(tmp_path, content, "Say {text}.")) == [
        ("a", "Say fine."),
        ("Total", "data.csv, line 3: Every cell that the prompt uses is empty."),
    ]
    assert read(tmp_path, content, "Say {text}.", is_older_job=True)[1].prompt == "Say ."
    assert read(tmp_path, content, "{n}: {text}.")[1].prompt == "1: ."
    assert "empty in 1 of its rows, such as 'text' on line 3" in caplog.text


@pytest.mark.parametrize(
    "texts", [['"Great" food', "b"], ['"never closed', "b", "c"], ['"a', 'b "c" d', '"e"'], ['5" nails', "b"]], ids=str
)
@pytest.mark.parametrize("first", ["", "n\t"])
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, texts, first):
    content = "".join(f"{first}{text}\n" for text in ["text", *texts])
    assert [row.prompt for row in read(tmp_path, content, name="data.tsv")] == texts


def test_the_user_settles_what_quotes_mean(tmp_path):
    content = 'id\ttext\n1\t"A start\n2\tAn end"\n'
    assert pairs(read(tmp_path, content, quotes=False)) == [("1", '"A start'), ("2", 'An end"')]
    assert pairs(read(tmp_path, content, quotes=True)) == [("1", "A start\n2\tAn end")]


@pytest.mark.parametrize("name", ["data.csv", "data.tsv"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("first", ["", "n,", "n;"])
def test_quotes_that_could_join_rows_stop_the_job(tmp_path, name, end, first):
    texts = ['"Great value', "terrible", "fine", 'the screen is 15"', "last"]
    content = "".join(f"{first}{text}{end}" for text in ["text", *texts])
    with pytest.raises(gemmule.PromptError, match=r"lines 2 to 5 are one row .* --quotes or --no-quotes"):
        read(tmp_path, content, name=name)
    assert [row.prompt for row in read(tmp_path, content, name=name, quotes=False)] == texts
    assert len(read(tmp_path, content, name=name, quotes=True)) == 2


def test_a_cell_that_is_properly_quoted_does_not_hide_doubtful_quotes(tmp_path):
    with pytest.raises(gemmule.PromptError, match="lines 3 to 4 are one row"):
        read(tmp_path, 'who,text\nAnn,"good, cheap"\n"Lee, B","Great\nCy,it is 15"\n')


@pytest.mark.parametrize(
    "content",
    ['text\r\n"a\nb"\r\nc\r\n', '"text"\n"a\nb"\n"c"\n', 'text\n"a\nb"\n"15"" wide"\n', 'n,text\n1,"a\nb"\n2,c\n'],
)
def test_cells_of_several_lines_that_a_program_quoted(tmp_path, content):
    first, _ = read(tmp_path, content)
    assert first.prompt == "a\nb"


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Привет"), ("gbk", "你好"), ("shift_jis", "表示")])
def test_other_encodings(tmp_path, caplog, encoding, text):
    content = f"id,text\n1,{text}\n".encode(encoding)
    assert pairs(read(tmp_path, content, encoding=encoding)) == [("1", text)] and not caplog.text
    with pytest.raises(gemmule.PromptError, match=r"data\.csv is not valid UTF-8: line 2 .* --encoding cp1252"):
        read(tmp_path, content)
    with pytest.raises(gemmule.PromptError, match=r"not valid UTF-8.* Name another --encoding"):
        read(tmp_path, content, encoding="utf-8")
    with pytest.raises(gemmule.OptionError, match="--encoding takes"):
        read(tmp_path, content, encoding="base64")


FRAME = pd.DataFrame(EXPECTED, columns=["id", "text"])
RECORDS = FRAME.to_dict("records")


@pytest.mark.parametrize(
    "content",
    [
        *(FRAME.to_json(orient=each) for each in ("columns", "records", "index", "split", "table")),
        *(FRAME.set_index("id").to_json(orient=each, indent=1) for each in ("columns", "index")),
        json.dumps(FRAME.to_dict("list")),
        *(json.dumps({"note": "x", **FRAME.to_dict(each)}) for each in ("dict", "list")),
        json.dumps({"stars": {"1": 5}, **FRAME.to_dict()}, sort_keys=True),
        json.dumps([["id", "text"], *EXPECTED]),
        "\n".join(json.dumps([each]) for each in RECORDS),
        json.dumps({"count": 2, "tags": ["x"], "result": {"rows": RECORDS}}),
        json.dumps({"result": {"rows": RECORDS}}),
        "\n".join(json.dumps(each, indent=2) for each in RECORDS),
        '{"data": [\n' + ",\n".join(map(json.dumps, RECORDS)) + "\n]}",
    ],
)
def test_json_in_its_usual_layouts(tmp_path, content):
    assert pairs(read(tmp_path, content, name="data.json")) == EXPECTED


@given(
    document=st.recursive(
        st.sampled_from([None, 1, "a", "text"]),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(["text", "id", "0", "data", "columns"]), inner, max_size=3)
        ),
        max_leaves=8,
    )
)
def test_any_json_gives_rows_or_a_clear_error(tmp_path_factory, document):
    try:
        rows = read(tmp_path_factory.getbasetemp(), json.dumps(document), name="data.json")
    except gemmule.PromptError as error:
        assert "data.json" in str(error)
    else:
        assert all(row.fault or row.prompt for row in rows)


def test_a_comment_above_a_document_is_named(tmp_path):
    with pytest.raises(gemmule.PromptError, match=r"line 1.*JSON has no comments"):
        read(tmp_path, f"// exported today\n{FRAME.to_json()}", name="data.json")


def test_half_an_emoji_spoils_no_row(tmp_path):
    assert pairs(read(tmp_path, '{"text": "cut \\ud83d"}', name="data.jsonl")) == [(1, "cut \ufffd")]


def test_one_object_is_one_row(tmp_path):
    assert pairs(read(tmp_path, '{\n "text": "a", "tags": ["b", "c"]\n}', name="data.json")) == [(1, "a")]
    assert pairs(read(tmp_path, '{"text": {"a": 1}}', name="data.jsonl")) == [(1, '{"a": 1}')]


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data", content)
        archive.writestr("__MACOSX/._data", "")
    return file.getvalue()


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, zipped, lambda data: pa.compress(data, "zstd", asbytes=True)]
)
def test_compressed_files(tmp_path, pack):
    lines = FRAME.to_json(orient="records", lines=True)
    for content in (CLEAN.encode("utf-16"), lines.encode()):
        assert pairs(read(tmp_path, pack(content), name="data.gz")) == EXPECTED
    assert pairs(read(tmp_path, pack(CLEAN.encode("cp1252")), name="data.gz", encoding="cp1252")) == EXPECTED


def test_a_list_of_prompts(tmp_path):
    lines = ['"Quoted", he said', "What is an id, text or prompt?", "prompt", "[1] a\tb"]
    for prompt in (None, "{text}"):
        assert [row.prompt for row in read(tmp_path, "\r\n\r\n".join(lines), prompt, "prompts.txt")] == lines
    assert [row.prompt for row in read(tmp_path, json.dumps(lines), None, "prompts.json")] == lines
    for table in ("prompt\na\n", "Title\nid\tprompt\n1\ta\n"):
        assert [row.prompt for row in read(tmp_path, table, None, "table.txt")] == ["a"]
    with pytest.raises(gemmule.PromptError, match="Its columns are: n, review"):
        read(tmp_path, "n\treview\n1\ta\n", None, "table.txt")


def test_a_folder_of_shards(tmp_path):
    for name in ("year=2024/part-2", "year=2024/part-10", "year=2025/part-1", "out"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"text": [name[10:]] * 2}), tmp_path / f"{name}.parquet")
    for name in ("README.md", "_SUCCESS", "out.parquet.results"):
        (tmp_path / name).write_text("no rows")
    rows = DataSet(tmp_path, "{year} {text}", output=tmp_path / "out.parquet")
    expected = [text for text in ("2024 part-2", "2024 part-10", "2025 part-1") for _ in range(2)]
    assert pairs(rows) == list(enumerate(expected, 1))


def test_a_folder_of_texts(tmp_path):
    (tmp_path / "a.txt").write_text("Café\r\nopen\r\n", "utf-16")
    (tmp_path / "b.md").write_text("# B")
    (tmp_path / "logo.png").touch()
    first, second = DataSet(tmp_path, "{name}: {text}")
    assert pairs([first, second]) == [("a.txt", "a: Café\nopen"), ("b.md", "b: # B")]
    assert next(iter(DataSet(tmp_path, None))).prompt == "Café\nopen"
    assert [row.id for row in DataSet(tmp_path, None, embeds=True)] == ["a.txt", "b.md", "logo.png"]
    (tmp_path / "c.txt").write_text("Café", "cp1252")
    with pytest.raises(gemmule.PromptError, match=r"c\.txt is not valid UTF-8: line 1 .* --encoding cp1252"):
        DataSet(tmp_path, None)


def test_a_text_model_goes_without_the_image_column(tmp_path, caplog):
    (path := tmp_path / "data.csv").write_text("text,image\na,https://example.org/a.png\n")
    (row,) = DataSet(path, "{text}", media=())
    assert (row.prompt, row.images) == ("a", ()) and "does not accept images" in caplog.text
    with pytest.raises(gemmule.UnsupportedError, match="does not accept images"):
        DataSet(path, "Describe it", media=())


@pytest.mark.parametrize("name", ["Customer's note", "Price, net", "Q1: rating", 'Size (")', "Café", "Größe"])
def test_any_column_can_be_named(tmp_path, name):
    saved = unicodedata.normalize("NFD", name.upper().replace("'", "\u2019"))
    content = pd.DataFrame({saved: ["a"], "other": ["b"]}).to_csv(index=False)
    assert pairs(read(tmp_path, content, f"Say {{{name}}}")) == [(1, "Say a")]
    with pytest.raises(gemmule.PromptError, match=r"Its columns are: .*, other"):
        read(tmp_path, content, f"Say {{{name}s}}")


def test_braces_that_are_no_placeholder_stay(tmp_path, caplog):
    prompt = """{text} is {good, bad}: {"text": 1} {'text': 1}"""
    assert read(tmp_path, "text\na", prompt)[0].prompt == prompt.replace("{text}", "a")
    assert [record.getMessage()[:11] for record in caplog.records] == ["{good, bad}"]
    with pytest.raises(gemmule.PromptError, match=r"no column 'q2: why'. Its columns are: text"):
        read(tmp_path, "text\na", "Say {Q2: why}")


def test_a_released_job_keeps_the_braces_that_it_left_alone(tmp_path):
    (path := tmp_path / "data.csv").write_text("text\n a \n")
    assert pairs(DataSet(path, "{text} {it's so}", verbatim=True)) == [(1, "a  {it's so}")]


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    assert len(read(tmp_path, "text\n" + "a" * 200_000)[0].prompt) == 200_000
    monkeypatch.setattr("gemmule.batch.readers.text_file.MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(gemmule.PromptError, match="over 1,000 characters"):
        read(tmp_path, "text\n" + "a" * 2000)


def test_json_lines_keep_the_type_of_each_id(tmp_path):
    ids = ["1", '"1"', "2.5", '{"a": [1]}', "false", "null"]
    lines = [f'{{"ID": {each}, "Prompt": "p\u2028"}}\r\n\r\n' for each in ids] + ["{broken\n", "3\n", "[" * 10**5]
    rows = read(tmp_path, "".join(lines).encode("utf-8-sig"), None, name="data.txt")
    assert [repr(row.id) for row in rows] == ["1", "'1'", "2.5", "{'a': [1]}", "False", "6", "7", "8", "9"]
    assert [row.prompt for row in rows] == ["p\u2028"] * 6 + [""] * 3
    assert "must be text" in read(tmp_path, '{"prompt": [1]}', None, "data.jsonl")[0].fault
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


def test_sparks_timestamps(tmp_path):
    moments = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), datetime.datetime(2025, 1, 2, 3, 4, 5, 6)]
    pq.write_table(
        pa.table({"until": moments}), tmp_path / "t", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert [row.prompt for row in DataSet(tmp_path / "t", "{until}")] == list(map(str, moments))


def test_bytes_in_a_cell_must_be_text(tmp_path):
    pq.write_table(pa.table({"prompt": ["é".encode(), b"\xff\xd8"]}), tmp_path / "t")
    text, binary = DataSet(tmp_path / "t", None)
    assert text.prompt == "é" and "not text" in binary.fault


def test_a_folder(tmp_path, caplog):
    for name in ("b.JPG", "a/c d.HEIC", ".thumbs/x.png", "._b.JPG", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert pairs(DataSet(tmp_path, "is it {name}?")) == [("b.JPG", "is it b?"), ("a/c d.HEIC", "is it c d?")]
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


def test_a_prompt_that_names_no_column_is_refused_unless_the_job_has_begun(tmp_path):
    with pytest.raises(gemmule.OptionError, match=r"every row would get the same prompt. The columns are: id, text"):
        read(tmp_path, CLEAN, "Summarise $text")
    assert [row.prompt for row in read(tmp_path, CLEAN, "Hello", is_older_job=True)] == ["Hello"] * 2


def test_a_text_model_gets_prompts_without_their_images_only_when_asked(tmp_path):
    (path := tmp_path / "data.csv").write_text("prompt,image\nWhat is this?,a.png\n")
    with pytest.raises(gemmule.UnsupportedError, match=r'does not accept images.* add --prompt "{prompt}"'):
        DataSet(path, None, media=())
    for rows in (DataSet(path, "{prompt}", media=()), DataSet(path, None, ReadOptions(is_older_job=True), media=())):
        assert [(row.prompt, row.images) for row in rows] == [("What is this?", ())]
