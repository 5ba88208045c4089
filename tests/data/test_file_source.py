import bz2
import csv
import gzip
import io
import json
import lzma
import os
import shutil
import tarfile
import time
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import s3
from cl_runtime.data.formats import block_reader
from cl_runtime.data.sources.base import DataGapError
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.sources.files import s3_filesystem
from cl_runtime.data.sources.files.disk_cache import SLOT_BYTES, DiskCache
from cl_runtime.data.spans import advance_cursor
from cl_runtime.errors import DataError, UnavailableError


def make_config(**data):
    features = {"numeric": ["x"], "categorical": ["city"]}
    data = {"history": "h", "id": "id", **data}
    return ModelConfig(name="m", data=data, label={"column": "y"}, features=features)


CONFIG = make_config()
HEADER = "id,x,city,y\n"


def make_records(start, stop):
    return [
        {"id": f"{i:04}", "x": i / 8, "city": f"c{i % 3}", "y": i % 2} for i in range(start, stop)
    ]


def make_csv_lines(start, stop):
    return "".join(",".join(map(str, r.values())) + "\n" for r in make_records(start, stop))


def encode_file(name, data):
    buffer = io.BytesIO()
    if ".parquet" in name:
        pq.write_table(pa.Table.from_pylist(data), buffer, row_group_size=70)
    elif ".tar" in name:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for record in data:
                fields = json.dumps({k: v for k, v in record.items() if k != "y"}).encode()
                for extension, content in {
                    "json": fields,
                    "y": b"%d" % record["y"],
                    "jpg": b"\xff",
                }.items():
                    member = tarfile.TarInfo(f"{'d' * 120}/{record['id']}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    elif ".jsonl" in name:
        buffer.write("".join(json.dumps(record) + "\n" for record in data).encode())
    else:
        buffer.write(
            (HEADER + "".join(",".join(map(str, r.values())) + "\n" for r in data)).encode()
        )
    content, compressed = buffer.getvalue(), io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(compressed, "w") as archive:
            archive.writestr("a.csv", content)
        return compressed.getvalue()
    compressors = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    compressors["zst"] = lambda raw: pa.compress(raw, "zstd", asbytes=True)
    return compressors.get(name.rpartition(".")[2], bytes)(content)


def to_records(table):
    columns = table.select(["id", "number:x", "category:city", "label"])
    return columns.rename_columns(["id", "x", "city", "y"]).to_pylist()


class SourceHarness:
    """A planner and a reader that share nothing but spans, as two processes do."""

    def __init__(self, location, config=CONFIG, growing=True):
        self.planner, self.reader = (
            open_source(str(location), config, growing=growing) for _ in "ab"
        )
        self.cursor = {}

    def read_next_rows(self, limit=10**9):
        spans = self.planner.take(self.planner.waiting(self.cursor), limit)
        table = self.reader.read(spans)
        advance_cursor(self.cursor, spans)
        return table

    def read_next_ids(self, limit=10**9):
        return [int(i) for i in self.read_next_rows(limit)["id"].to_pylist()]


def read_history(path, content, config=CONFIG):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return SourceHarness(path, config, growing=False).read_next_rows()


def set_file_age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, request):
    monkeypatch.setattr(block_reader, "BLOCK_BYTES", 50_000 if ".tar" in request.node.name else 512)
    monkeypatch.setattr(s3_filesystem, "PAGE_BYTES", 4096)


FILE_NAMES = (
    "a.csv a.csv.gz a.csv.bz2 a.csv.xz a.csv.zip a.jsonl a.jsonl.zst a.parquet a.tar a.tar.gz"
)


@pytest.mark.parametrize("name", FILE_NAMES.split())
def test_formats_in_consecutive_and_shuffled_spans(tmp_path, name):
    (tmp_path / name).write_bytes(encode_file(name, make_records(0, 200)))
    harness = SourceHarness(tmp_path, make_config(cache_gb=0.001), growing=False)
    [full_span] = harness.planner.waiting({})
    table = pa.concat_tables(harness.read_next_rows(37) for _ in range(7))
    assert to_records(table) == make_records(0, 200)
    assert table["offset"].to_pylist() == list(range(200))
    assert set(table["partition"].to_pylist()) == {name}
    for start in (150, 3, 90):
        span = full_span.model_copy(update={"start": start, "stop": start + 40})
        assert to_records(harness.reader.read([span])) == make_records(start, start + 40)


def test_a_compressed_file_is_not_open_decompressed_for_each_span(tmp_path, monkeypatch):
    open_calls, original = [], block_reader._open_decompressed
    monkeypatch.setattr(
        block_reader, "_open_decompressed", lambda *a: open_calls.append(1) or original(*a)
    )
    (tmp_path / "a.csv.gz").write_bytes(encode_file("a.csv.gz", make_records(0, 2000)))
    harness = SourceHarness(tmp_path, make_config(cache_gb=0.001))
    assert [i for _ in range(100) for i in harness.read_next_ids(20)] == list(range(2000))
    assert len(open_calls) <= 3


@pytest.mark.parametrize(
    "text",
    [
        "id;x;city;y\n007;1,5;Oslo;1\n8;1.234,0;NA;0",
        "\ufeffID\tX\t City \tY\r\n\r\n007\t1.5\tOslo\tyes\r\n\t\t\t\r\n8\t1234\tNA\tno\r\n",
        'Sales, by city\n\ny,note,id,x,city\n1,"a\n\n""b""",007,1.5,Oslo\n0,5" disk,8,1234,NA\n',
        "id,x,city,y\r007,1.5,Oslo,1,\r8,1234,NA,0,\r",
    ],
)
def test_csv_dialects_are_detected(tmp_path, text):
    assert to_records(read_history(tmp_path / "a.csv", text)) == [
        {"id": "007", "x": 1.5, "city": "Oslo", "y": 1},
        {"id": "8", "x": 1234, "city": "NA", "y": 0},
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text('a,"\n\r ', max_size=30), min_size=1, max_size=80), st.booleans())
def test_quoting_across_blocks(tmp_path_factory, notes, quote_all):
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows(
        [["id", "x", "city", "y"], *([i, 1, f"<{n}>", 1] for i, n in enumerate(notes))]
    )
    table = read_history(tmp_path_factory.mktemp("q") / "a.csv", text.getvalue())
    assert table["category:city"].to_pylist() == [f"<{note}>" for note in notes]


@pytest.mark.parametrize(
    ("invalid", "reason"),
    [
        ("1,2", "has 2 fields, and the header 4"),
        ("1,2,3,1,5", "has 5 fields, and the header 4"),
        ('1,2,3,1,","', "has 5 fields, and the header 4"),
        ('1,2,"open,1', "does not end with its closing quote"),
        ('1,2,"a"b,1', "does not end with its closing quote"),
        ("1,2,\udce9,1", "is not UTF-8 text; data.encoding can name another"),
    ],
)
def test_a_malformed_line_is_one_rejected_row(tmp_path, invalid, reason):
    text = (
        HEADER
        + make_csv_lines(0, 50)
        + invalid
        + "\n"
        + make_csv_lines(50, 99).replace("c1", '"c1"')
    )
    table = read_history(tmp_path / "a.csv", text.encode(errors="surrogateescape"))
    assert table.filter(table["error"].is_valid())["offset"].to_pylist() == [50]
    assert reason in table["error"][50].as_py()
    assert to_records(table.filter(table["error"].is_null())) == make_records(0, 99)


def test_a_malformed_record_does_not_alter_other_records(tmp_path, monkeypatch):
    monkeypatch.setattr(block_reader, "BLOCK_BYTES", 1 << 22)
    cities = ["Zürich", 'a,"b"\nc', "long," * 250_000 + "end"]
    text = 'id,x,city,y,,\n1,2\n0,1,Zürich,1\n1,1,"a,""b""\nc",1,,,"", \n'
    table = read_history(tmp_path / "a.csv", f'{text}2,1,"{cities[2]}",1,\n')
    assert table["category:city"].to_pylist() == [None, *cities]
    assert table["error"].is_valid().to_pylist() == [True, False, False, False]


@pytest.mark.parametrize(
    "invalid",
    ['{"id": 1', "[1]", '{"id": "1"} {"id": "2"}', '{"other": 1}', '{"x": ' + "[" * 99_999 + "}"],
    ids=range(5),
)
def test_invalid_json_is_one_rejected_row(tmp_path, monkeypatch, invalid):
    monkeypatch.setattr(block_reader, "BLOCK_BYTES", 1 << 20)
    text = (
        encode_file(".jsonl", make_records(0, 50))
        + invalid.encode()
        + b"\n"
        + encode_file(".jsonl", make_records(50, 99))
    )
    table = read_history(tmp_path / "a.jsonl", text)
    assert table.filter(table["error"].is_valid())["offset"].to_pylist() == [50]
    assert to_records(table.filter(table["error"].is_null())) == make_records(0, 99)


@pytest.mark.parametrize(
    ("last_fields", "city"),
    [
        ({"CITY": 7}, "7"),
        ({"city": 2**70 + 1}, str(2**70 + 1)),
        ({"city": "2024-01-02"}, "2024-01-02"),
    ],
)
def test_json_fields_may_change_case_and_type(tmp_path, monkeypatch, last_fields, city):
    monkeypatch.setattr(block_reader, "BLOCK_BYTES", 1 << 20)
    data = [{"id": 1, "x": 1, "y": 1, "city": 5.0}] * 20 + [{"id": 1, **last_fields}]
    table = read_history(tmp_path / "a.jsonl", encode_file(".jsonl", data))
    assert table["category:city"].to_pylist() == ["5"] * 20 + [city]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,x,citty,y\n1,1,a,1\n", "no column 'city' .did you mean 'citty'"),
        ("a.jsonl", b'{"id": 1, "x": 1, "y": 1}\n', "no column 'city'"),
        ("a.csv", b"id,x,x,city,y\n1,1,1,a,1\n", "several columns named 'x'"),
        ("a.csv", b'id,x,city,y\n1,"1,234",a,1\n', "row 1: x: '1,234' is ambiguous"),
        ("a.csv", HEADER.encode(), "no rows"),
        ("a.csv", HEADER.encode("utf-16"), "data.encoding"),
        ("a.json", b'[{"id": 1}]', "one object a line"),
        ("a.xlsx", b"PK", "is not Parquet, CSV"),
        ("a.parquet", b"PAR1", "no valid Parquet footer"),
        ("a.csv.gz", gzip.compress(HEADER.encode())[:-5], "truncated"),
    ],
    ids=range(10),
)
def test_unusable_history_is_one_clear_error(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read_history(tmp_path / name, content)


def test_spreadsheet_dates_need_their_format(tmp_path):
    text = "id,x,city,y,t\n1,1,a,1,45293.5\n2,1,a,1,\n"
    with pytest.raises(DataError, match="excel"):
        read_history(tmp_path / "a.csv", text, make_config(event_time="t"))
    table = read_history(tmp_path / "a.csv", text, make_config(event_time="t", time_format="excel"))
    assert table["event_time"].to_pylist() == [1704196800, None]
    assert table["error"].to_pylist() == [None, "t: is missing"]


def test_missing_history_is_an_error(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        SourceHarness(tmp_path / "absent", growing=False).read_next_rows()


def test_data_encoding_selects_the_text_encoding(tmp_path):
    table = read_history(
        tmp_path / "a.csv", f"{HEADER}1,1,Malmö,1".encode("utf-16"), make_config(encoding="utf-16")
    )
    assert table["category:city"].to_pylist() == ["Malmö"]


def test_files_arrive_in_any_order_and_are_deleted(tmp_path):
    harness = SourceHarness(tmp_path)
    assert harness.read_next_ids() == []
    for name, start in (("10.csv", 2), ("9.parquet", 0), (".hidden.csv", 9), ("a.csv.tmp", 9)):
        (tmp_path / name).write_bytes(encode_file(name, make_records(start, start + 2)))
    assert harness.read_next_ids() == [0, 1, 2, 3]
    (tmp_path / "10.csv").unlink()
    (tmp_path / "city=Oslo").mkdir()
    pq.write_table(pa.table({"id": [4], "y": [True], "new": [1]}), tmp_path / "city=Oslo/1.parquet")
    assert to_records(harness.read_next_rows()) == [{"id": "4", "x": None, "city": "Oslo", "y": 1}]
    assert SourceHarness(tmp_path / "**/*.parquet", growing=False).read_next_ids() == [0, 1, 4]


def test_a_file_moved_after_it_was_read_is_not_read_again(tmp_path):
    (tmp_path / "done").mkdir()
    (tmp_path / "a.csv").write_text(HEADER + make_csv_lines(0, 2))
    harness = SourceHarness(tmp_path)
    assert harness.read_next_ids() == [0, 1]
    (tmp_path / "a.csv").rename(tmp_path / "done/a.csv")
    assert harness.read_next_ids() == []
    (tmp_path / "b.csv").write_text(HEADER + make_csv_lines(0, 2))
    assert harness.read_next_ids() == [0, 1]


def test_new_and_appended_files_are_detected_in_a_large_directory(tmp_path):
    for i in range(100):
        (tmp_path / f"{i}.csv").write_text(HEADER + make_csv_lines(i, i + 1))
    harness = SourceHarness(tmp_path)
    assert harness.read_next_ids() == list(range(100))
    (tmp_path / "new.csv").write_text(HEADER + make_csv_lines(100, 101))
    assert harness.read_next_ids() == [100]
    with (tmp_path / "new.csv").open("a") as file:
        file.write(make_csv_lines(101, 102))
    assert harness.read_next_ids() == [101]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.csv.gz", "a.parquet", "a.tar"])
def test_an_incrementally_written_file_yields_each_row_once(tmp_path, name):
    data = [{**r, "city": '"a\nb"' if name == "a.csv" else "ab"} for r in make_records(0, 200)]
    content, harness, read_records = (
        encode_file(name, data),
        SourceHarness(tmp_path, make_config(settle=1000)),
        [],
    )
    size = len(content) // (7 if name == "a.tar" else 100) + 1
    with (tmp_path / name).open("wb", buffering=0) as file:
        for start in range(0, len(content), size):
            file.write(content[start : start + size])
            read_records += to_records(harness.read_next_rows())
    assert read_records == [{**r, "city": r["city"].strip('"')} for r in data]


def test_an_unterminated_last_line_is_read_after_the_settle_time(tmp_path):
    path, harness = tmp_path / "a.csv", SourceHarness(tmp_path, make_config(settle=1000))
    path.write_text(HEADER + make_csv_lines(0, 3).strip())
    assert harness.read_next_ids() == [0, 1] and harness.planner.incomplete_files == ["a.csv"]
    set_file_age(path, 2000)
    assert harness.read_next_ids() == [2] and not harness.planner.incomplete_files
    path.write_text(HEADER + make_csv_lines(0, 4))
    assert harness.read_next_ids() == [3]


def test_a_file_that_stays_corrupt_is_an_error(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    set_file_age(tmp_path / "a.parquet", 10_000)
    with pytest.raises(DataError, match="Repair or remove the file"):
        SourceHarness(tmp_path).read_next_rows()


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_a_change_is_a_gap_but_a_copy_is_not(tmp_path, name):
    path, harness = tmp_path / name, SourceHarness(tmp_path)
    path.write_bytes(encode_file(name, make_records(0, 300)))
    assert harness.read_next_ids(5) == [0, 1, 2, 3, 4]
    os.replace(shutil.copy(path, tmp_path / "copy.tmp"), path)
    assert harness.read_next_ids(1) == [5]
    planned = harness.planner.waiting(harness.cursor)
    path.write_bytes(encode_file(name, make_records(1, 301)))
    with pytest.raises(DataGapError, match="changed"):
        harness.reader.read(planned)
    with pytest.raises(DataGapError, match="cl-runtime skip") as caught:
        harness.read_next_rows()
    advance_cursor(harness.cursor, caught.value.spans)
    assert harness.read_next_ids() == []


def test_a_file_deleted_with_untrained_rows_is_a_gap(tmp_path):
    (tmp_path / "a.csv").write_text(HEADER + make_csv_lines(0, 9))
    harness = SourceHarness(tmp_path)
    harness.read_next_rows(4)
    (tmp_path / "a.csv").unlink()
    with pytest.raises(DataGapError, match="5 untrained rows") as caught:
        harness.read_next_rows()
    advance_cursor(harness.cursor, caught.value.spans)
    assert harness.read_next_ids() == []


def test_s3_prefixes_globs_and_objects_are_read(s3_bucket):
    client, bucket = s3.create_boto_client(), s3.split_url(s3_bucket)[0]

    def put_file(key, start):
        client.put_object(
            Bucket=bucket, Key=key, Body=encode_file(key, make_records(start, start + 300))
        )

    for i, key in enumerate(
        ["d/1.parquet", "d/2.csv.gz", "d/3.jsonl", "d/e/4.csv.zip", "d2/5.csv"]
    ):
        put_file(key, 300 * i)
    harness = SourceHarness(f"{s3_bucket}/d")
    assert harness.read_next_ids(450) + harness.read_next_ids() == list(range(1200))
    assert SourceHarness(f"{s3_bucket}/d*/*.csv", growing=False).read_next_ids() == list(
        range(1200, 1500)
    )
    assert SourceHarness(f"{s3_bucket}/d/3.jsonl", growing=False).read_next_ids() == list(
        range(600, 900)
    )
    put_file("d/1.parquet", 1)
    with pytest.raises(DataGapError, match="changed"):
        harness.read_next_rows()
    with pytest.raises(DataError, match="NoSuchBucket"):
        SourceHarness(f"{s3_bucket}-absent/d").read_next_rows()


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz"])
def test_an_outage_during_a_read_is_retriable(s3_bucket, monkeypatch, name):
    body = encode_file(name, make_records(0, 300))
    s3.create_boto_client().put_object(Bucket=s3.split_url(s3_bucket)[0], Key=name, Body=body)
    harness = SourceHarness(s3_bucket)
    spans = harness.planner.waiting({})

    def raise_unavailable(*_):
        raise UnavailableError("down")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="down"):
        patch.setattr(s3_filesystem.S3Filesystem, "_fetch_page", raise_unavailable)
        harness.reader.read(spans)
    assert harness.read_next_ids() == list(range(300))


def test_the_cache_evicts_the_least_recently_used_entry():
    cache, data = DiskCache(4 * SLOT_BYTES), {key: os.urandom(SLOT_BYTES + 1) for key in "abc"}
    for key in "abac":
        cache.get(key) or cache.put(key, data[key])
    assert [cache.get(key) for key in "abc"] == [data["a"], None, data["c"]]
