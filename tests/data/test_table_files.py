import gzip

import duckdb
import pytest
import torch
from torch.testing import assert_close

from flower_dsgdam.errors import InputError


def to_decimal_comma(text):
    return text.replace(",", ";").replace(".", ",")


def insert_line(text, line_number, line):
    lines = text.splitlines()
    lines.insert(line_number - 1, line)
    return "\n".join(lines)


FILE_VARIANTS = {
    "semicolons and decimal commas": to_decimal_comma,
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Export, May 2024\n\n" + text,
    "padded title": lambda text: "Export;;;\n;;;\n" + to_decimal_comma(text),
    "empty rows": lambda text: insert_line(insert_line(text, 9, ""), 5, ",,,") + "\n \n\n",
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "mixed line endings": lambda text: text.replace("\n", "\r\n", 7),
    "spaces": lambda text: text.replace(",", " ,\u00a0"),
    "capitals": str.upper,
    "decomposed accents": lambda text: text.replace("ü", "u\u0308", 9),
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "row names": lambda text: "".join(
        f"{row or ''},{line}\n" for row, line in enumerate(text.splitlines())
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_parse_to_same_rows(write_file, make_table, prepare_data, variant):
    clean = write_file("clean.csv", make_table())
    variant_path = write_file("variant.csv", FILE_VARIANTS[variant](clean.read_text("utf-8")))
    assert_close(
        prepare_data(variant_path).get_train_batch(),
        prepare_data(clean).get_train_batch(),
        rtol=0,
        atol=0,
    )


def test_parquet_and_gzip_match_csv(write_file, make_table, prepare_data):
    clean = write_file("clean.csv", make_table() | {"smoker": ["true", "false", ""] * 20})
    parquet = clean.with_name("typed.parquet")
    duckdb.read_csv(str(clean)).write_parquet(str(parquet))
    compressed = write_file("compressed.csv.gz", gzip.compress(clean.read_bytes()))
    inputs, _ = prepare_data(clean, label="label").get_train_batch()
    for path in (parquet, compressed):
        assert_close(prepare_data(path).get_train_batch()[0], inputs)


def test_file_name_is_not_interpreted_as_glob(write_file, make_table, prepare_data):
    for name, row_count in [("a1", 20), ("a[1]", 40)]:
        path = write_file(f"{name}.csv", make_table(row_count))
        table = duckdb.read_csv(str(write_file("source.csv", path.read_bytes())))
        table.write_parquet(str(path.with_suffix(".parquet")))
    assert (
        len(prepare_data(path.with_suffix(".parquet"), train_on_all_rows=True).shards.train) == 40
    )


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,5", "1,234", "2"], [1.5, 1.234, 2]),
        (["1.234,5", "1.234", "1 000"], [1234.5, 1234, 1000]),
        (["$1,234.50", "1,234", "1,000,000"], [1234.5, 1234, 1e6]),
        (["1.234", "1e3", " 7 "], [1.234, 1000, 7]),
        (["(2.5)", "3-", "−4"], [-2.5, -3, -4]),
        (["50%", "12,5 %", "1"], [0.5, 0.125, 1]),
        (["1", "NA", "3"], [1, 2, 3]),
        (["1", "?", "3"], [1, 2, 3]),
    ],
)
def test_localized_numbers_are_parsed(write_file, prepare_data, cells, numbers):
    path = write_file("workers/a.csv", {"x": cells * 4, "label": [0, 1] * 6})
    inputs, _ = prepare_data(
        path.parent, train_on_all_rows=True, standardize=False
    ).get_train_batch()
    assert inputs[:3].tolist() == [[value] for value in numbers]


@pytest.mark.parametrize(
    ("cell", "other_column"),
    [("1,234", ["5", "6"]), ("1.234", ["5", "6"]), ("1.234", ["0,5", "0.5"])],
)
def test_ambiguous_number_is_rejected(write_file, prepare_data, cell, other_column):
    path = write_file("data.csv", {"x": ["7", cell], "z": other_column, "label": [0, 1]}, ";")
    with pytest.raises(InputError, match=f"line 3: '{cell}' in the column 'x'"):
        prepare_data(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("50,100.5,no", "line 12 has fewer cells"),
        ("50,100,5,Oslo,no", "line 12 has more cells"),
        ("50,12 kg,Oslo,no", "line 12: the column 'income' is numeric, but .*'12 kg'"),
        ("50,inf,Oslo,no", "line 12: the column 'income' is numeric"),
        ("50,1e99,Oslo,no", "line 12: the column 'income' is numeric"),
        ("Total,5000,,", "line 12 has no label"),
        ('50,100.5,"Oslo,no', "quote"),
    ],
)
def test_malformed_row_error_has_location(write_file, make_table, prepare_data, line, message):
    text = "Title\n\n" + write_file("clean.csv", make_table()).read_text("utf-8")
    with pytest.raises(InputError, match=message):
        prepare_data(write_file("data.csv", insert_line(text, 12, line)))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "x,label\n1,é\n".encode("latin-1"), {}, "line 2 is not UTF-8"),
        ("a.csv", "", {}, "no rows"),
        ("a.csv", "x,label\n", {}, "no rows"),
        ("a.csv", "x,X,label\n1,2,3\n", {}, "two columns named 'X'"),
        ("a.csv", "x,sick\n1,2\n", {}, "--label; its header has 'x', 'sick'"),
        ("a.csv", "y,class\n1,2\n", {}, "--label"),
        ("a.csv", "x,z,sick\n1,2,y\n", {}, "--label; its header has 'x', 'z', 'sick'"),
        ("a.csv", "x,sick\n1,2\n", {"label": "sik"}, "did you mean 'sick'"),
        ("a.csv", "x label\n1 2\n", {}, "single column"),
        ("a.parquet", "x,label\n1,2\n", {}, "Cannot read .* as a table"),
    ],
)
def test_invalid_table_is_rejected(write_file, prepare_data, name, content, options, message):
    with pytest.raises(InputError, match=message):
        prepare_data(write_file(name, content), **options)


@pytest.mark.parametrize("delimiter", [",", "\t", "|"])
def test_rows_merged_by_stray_quotes_produce_warning(
    write_file, make_table, prepare_data, delimiter
):
    cities = ["Oslo"] * 10 + ["<Lima"] + ["Oslo"] * 8 + ["Lima>"] + ["two\nlines"] * 40
    clean = write_file("clean.csv", make_table() | {"city": cities}, delimiter)
    quoted = clean.read_text("utf-8").replace("<", '"').replace(">", '"')
    assert not prepare_data(clean).warning_text
    assert (
        "line 12: a quoted cell spans lines"
        in prepare_data(write_file("data.csv", quoted)).warning_text
    )


def test_markup_and_sql_are_read_literally(write_file, prepare_data):
    name, values = '"); DROP TABLE cells; --', ["<b>x</b>", "=1+1", "it's"]
    prepared = prepare_data(
        write_file("data.csv", {name: values * 10, "<i>": [0, 1] * 15}), label="<i>"
    )
    (feature,) = prepared.encoding.feature_schema.features
    assert (feature.name, set(feature.categories)) == (name.lower(), set(values))


def test_encoding_reads_unlabeled_rows_with_unseen_categories(write_file, make_table, prepare_data):
    encoding = prepare_data(write_file("data.csv", make_table()), standardize=False).encoding
    new_path = write_file(
        "new.csv", "Title\nCITY;note;income;age\noslo;1,234;2,5;30\nLima;x;7;40\n"
    )
    inputs, _ = encoding.read(new_path).get_batch(torch.arange(2))
    assert inputs.tolist() == [[30, 1, 0, 0, 2.5], [40, 0, 0, 0, 7]]
    with pytest.raises(InputError, match="no column 'income'"):
        encoding.read(write_file("short.csv", "city,age\nOslo,3\n"))
    with pytest.raises(InputError, match="line 2: the column 'age' is numeric"):
        encoding.read(write_file("non-numeric.csv", "city,age,income\nOslo,old,3\n"))
