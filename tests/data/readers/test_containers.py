"""The same records give the same samples, however pyarrow and pandas store them."""

import gzip
import json
import random

import pytest
from conftest import ROOT, references, run

CASES = ROOT / "tests/data/readers/cases"
AWKWARD = [
    '"',
    "'",
    ",",
    ";",
    "\t",
    "\n",
    "\r\n",
    "\\",
    " ",
    "é",
    "😀",
    "NA",
    "null",
    "007",
    "{",
    "]",
    "words",
]


@pytest.fixture
def pa():
    references()
    import pyarrow.csv
    import pyarrow.feather
    import pyarrow.parquet

    return pyarrow


@pytest.fixture
def data(job):
    """Gives the first samples of a file, with only `data.train` and a template."""
    job.file.write_text(
        '[model]\nfamily = "gpt2"\nlayers = 1\nhidden = 8\nheads = 1\nvocab = 256\nsequence = 700\n'
        '[data]\nshuffle = false\n[train]\nsteps = 2\nbatch = 2\n[output]\ndir = "out"\n'
    )
    return lambda path, count=30, **more: job.samples(count, data__train=path, **more)


def texts(seed):
    chance = random.Random(seed)
    while True:
        yield "".join(chance.choices(AWKWARD, k=chance.randint(1, 9)))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_everywhere(pa, folder, records):
    import pandas

    table = pa.Table.from_struct_array(pa.array(records))
    frame = pandas.DataFrame(records)
    pa.parquet.write_table(table, folder / "groups.parquet", row_group_size=7, compression="zstd")
    frame.to_parquet(folder / "no-extension")
    pa.feather.write_feather(table, folder / "lz4.feather", chunksize=11)
    (folder / "saved").mkdir()
    (folder / "saved/state.json").write_text("{}")
    with pa.ipc.new_stream(folder / "saved/data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table)
    frame.to_csv(folder / "pandas.csv")
    half = table.slice(len(table) // 2)
    with (folder / "joined.arrow").open("wb") as file:
        for part in (table.slice(0, len(table) // 2), half):
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(part)
    frame.to_csv(folder / "excel.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv(folder / "wide.tsv", index=False, sep="\t", encoding="utf-16")
    frame.to_json(folder / "array.json.gz", orient="records", indent=2)
    with pa.CompressedOutputStream(folder / "lines.jsonl.zst", "zstd") as stream:
        stream.write(frame.to_json(orient="records", lines=True).encode())
    return sorted(folder.iterdir())


def test_instructions_are_the_same_in_every_container_and_as_chats(job, data, pa):
    words = texts(1)
    records = [
        dict(instruction=next(words), input=next(words) * (n % 2), output=next(words)) for n in range(30)
    ]
    chats = [
        dict(
            messages=[
                dict(role="user", content="\n".join(filter(None, [a, b]))),
                dict(role="assistant", content=c),
            ]
        )
        for a, b, c in map(dict.values, records)
    ]
    expected = data(write_lines(job.folder / "chats.jsonl", chats), data__chat_template="chatml")
    (folder := job.folder / "files").mkdir()
    pa.Table.from_pylist(chats).to_pandas().to_csv(folder / "from-numpy.csv")
    pa.csv.write_csv(pa.Table.from_pylist(records), folder / "arrow.csv")
    for path in write_everywhere(pa, folder, records):
        assert data(path, data__chat_template="chatml") == expected, path.name


def test_chats_with_tools_are_the_same_in_every_container(job, data, pa):
    words = texts(2)
    records = [json.loads(line) for line in (CASES / "tool_call.jsonl").read_text().splitlines() * 5]
    for number, record in enumerate(records):
        record["messages"][1]["tool_calls"][0]["function"]["arguments"] = [
            {"port": next(words)},
            {"days": -2},
            {"at": 1e-05},
        ][number % 3]
        record["messages"][3]["content"] = next(words)
    records.append(dict(messages=[dict(role="user", content="a"), dict(role="assistant", content="b")]))
    expected = data(write_lines(job.folder / "chats.jsonl", records), 11, data__chat_template="chatml")
    (folder := job.folder / "files").mkdir()
    for path in write_everywhere(pa, folder, records):
        assert data(path, 11, data__chat_template="chatml") == expected, path.name


def test_compressed_and_utf16_text_is_the_same_text(job, data):
    text = job.corpus.read_text() * 40 + "😀" * 200_000
    job.corpus.write_text(text)
    (job.folder / "text.txt.gz").write_bytes(
        gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode())
    )
    (job.folder / "wide.txt").write_text(text, encoding="utf-16")
    expected = data(job.corpus, data__shuffle=True)
    assert data("text.txt.gz", data__shuffle=True) == expected
    assert data("wide.txt", data__shuffle=True, data__cache="cache") == expected
    assert [path.suffix for path in (job.folder / "cache").iterdir()] == [".tokens"]


def test_a_spreadsheets_title_and_empty_rows_are_not_records(job, data):
    expected = data(write_lines(job.folder / "pairs.jsonl", [dict(prompt="a,b", completion="c")] * 2), 3)
    (job.folder / "sheet.csv").write_text(
        "Our pairs;;\n\nPrompt;Completion;\na,b;c;\n;;\nPrompt;Completion;\na,b;c;"
    )
    assert data("sheet.csv", 3) == expected


def test_rows_of_any_length_survive_every_block_boundary(job, data, pa):
    chance, words = random.Random(4), texts(4)
    table = pa.table({"text": [next(words) * chance.choice([1, 30, 3000]) for _ in range(150)]})
    pa.csv.write_csv(table, job.folder / "long.csv")
    expected = data(write_lines(job.folder / "long.jsonl", table.to_pylist()), 200, data__shuffle=True)
    assert data("long.csv", 200, data__shuffle=True) == expected


def test_a_dictionary_is_not_expanded_all_at_once(job, data, pa):
    repeated = pa.DictionaryArray.from_arrays([0] * 2048, ["x" * 600_000])
    table = pa.table({"text": ["words"] * 2048, "other": repeated})
    pa.parquet.write_table(table, job.folder / "dictionary.parquet", store_schema=False)
    assert data("dictionary.parquet", 1)


def test_a_damaged_file_is_named_with_the_place(job, data, pa):
    words = texts(3)
    table = pa.table({"text": [next(words) for _ in range(3000)]})
    pa.parquet.write_table(
        table, job.folder / "p", row_group_size=1000, use_dictionary=False, write_page_checksum=True
    )
    with pa.ipc.new_stream(job.folder / "s", table.schema) as stream:
        stream.write_table(table, max_chunksize=1000)
    pa.feather.write_feather(table, job.folder / "f")
    parquet, stream, feather = ((job.folder / name).read_bytes() for name in "psf")
    middle = len(parquet) // 2
    lines = b"".join(json.dumps(row).encode() + b"\n" for row in table.to_pylist())
    with pa.CompressedOutputStream(job.folder / "bomb", "zstd") as bomb:
        for _ in range(65):
            bomb.write(b" " * 2**24)
    for name, content, place in [
        ("cut.parquet", parquet[:-9], ": in its footer"),
        ("flipped.parquet", parquet[:middle] + b"\xff" * 9 + parquet[middle + 9 :], ": from row 1001"),
        ("cut.arrow", stream[: len(stream) // 2], ": from row 1001"),
        ("unended.arrow", stream[:-8], ": from row 3001"),
        ("cut.feather", feather[:-9], ": in its footer"),
        ("cut.jsonl.gz", gzip.compress(lines)[:-3], ": before byte"),
        ("cut.jsonl.zst", pa.compress(lines, "zstd", asbytes=True)[:-9], ": before byte"),
        ("bomb.jsonl.zst", (job.folder / "bomb").read_bytes(), ": by byte"),
        ("cut.csv", b'prompt,completion\n"a\nb",c\nd,"e', ":4: a quotation mark"),
        ("stray.tsv", b'prompt\tcompletion\n"a\tb\nsay "c\td\n', ":2: a cell starts with a quotation mark"),
        ("other.csv", b"question,answer\na,b\n", ':1: the header has no column "text"'),
        ("short.csv", b"prompt,completion\na,b\nc", ":3: the row has 1 cell"),
        ("latin.csv", b"prompt,completion\na,caf\xe9", ":2:6: the byte 0xE9"),
        ("unknown.bin", b"\1\2\3\4", " say what it holds; set data.format"),
    ]:
        (job.folder / name).write_bytes(content)
        assert name + place in job.run("prepare", data__train=name, status=2).stderr


def test_prepare_describes_the_data_and_marks_what_is_trained(job, data):
    settings = dict(data__train=CASES / "alpaca.jsonl", data__chat_template="chatml")
    assert job.run("prepare", **settings).stdout.splitlines()[1:5] == [
        '  Schema:  Alpaca instructions in "instruction" and "output", as chats',
        "  Lengths: 82 tokens at the median, 82 at 90%, 82 at 99%, and 82 at most",
        "  Trained: 16% of the tokens",
        "  Passes:  4.00 in 2 steps",
    ]
    shown = run([*job.command("prepare", **settings), "--show", "1", "--decode"]).stdout
    assert "Add these.\n4, 1, 6<|im_end|>\n<|im_start|>assistant\n⟦11<|im_end|>\\u0003⟧\n" in shown


def test_a_run_keeps_its_date_across_a_resume(job, data):
    (job.folder / "dated.jinja").write_text("{{ strftime_now('%F') }}{{ messages[-1].content }}")
    settings = dict(data__train=CASES / "alpaca.jsonl", data__chat_template="dated.jinja")
    east, west = {"TZ": "EAST-13"}, {"TZ": "WEST+12"}
    shown = [
        run([*job.command("prepare", **settings), "--show", "1"], env=zone).stdout for zone in (east, west)
    ]
    assert shown[0] != shown[1]
    job.run(**settings, env=east)
    job.run(**settings, train__steps=3, env=west)
    assert job.steps("resume") == [2]


def test_public_files_train_as_they_are_shipped(job, data, shared_data):
    chats = shared_data / "chats"
    settings = dict(data__chat_template="chatml", model__sequence=4000)
    assert data(chats / "alpaca_en_demo.json", 200, **settings) == data(
        chats / "alpaca_chats.jsonl", 200, **settings
    )
    result = job.run(data__train=chats / "glaive_toolcall_en_demo.json", **settings)
    assert "leaves out" not in result.stderr
    assert "preference data" in job.run(data__train=chats / "dpo_en_demo.json", status=2, **settings).stderr
