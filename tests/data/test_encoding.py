import json

import pytest

from flower_dsgdam.data import Encoding
from flower_dsgdam.errors import InputError

SCALING = {"factor": "AAAAAAAAAEA=", "mean": "AAAAAAAA4D8=", "standardize": True}
LABELING = {"index": {"yes": 1}, "names": ["not yes", "yes"], "rest": 0}
NON_UTF8_LABELING = {"index": {"caf\udce9": 0}, "names": ["caf\udce9"], "rest": None}
FEATURE = {"categories": ["são paulo"], "marks_blanks": False, "name": "city"}
STORED_SCHEMAS = {
    "table": {"features": [FEATURE]},
    "libsvm": {"first_index": 1, "last_index": 1},
    "images": {"size": [1, 4, 4]},
    "tensors": {"relabeled": True, "shapes": [[3], []]},
}


def format_stored_encoding(data_format="table", **overrides):
    stored = {
        "kind": data_format,
        "labeling": LABELING,
        "layout": STORED_SCHEMAS[data_format],
        "remarks": ["Left out as identifiers: 'id'."],
        "scaling": SCALING,
        "version": 1,
    }
    return json.dumps(stored | overrides, separators=(",", ":"))


@pytest.mark.parametrize("labeling", [LABELING, NON_UTF8_LABELING, None])
@pytest.mark.parametrize("data_format", STORED_SCHEMAS)
def test_json_round_trip_is_byte_identical(data_format, labeling):
    text = format_stored_encoding(data_format, labeling=labeling)
    encoding = Encoding.from_json(text)
    assert (encoding.scaling.mean.tolist(), encoding.scaling.factor.tolist()) == ([0.5], [2])
    assert encoding.to_json() == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"version": 1}',
        format_stored_encoding(version=2),
        format_stored_encoding(kind="audio"),
        format_stored_encoding(unknown=1),
        format_stored_encoding(scaling=SCALING | {"unknown": 1}),
        format_stored_encoding(scaling=SCALING | {"mean": 1}),
        format_stored_encoding(labeling=LABELING | {"unknown": 1}),
        format_stored_encoding(layout={"features": [FEATURE], "unknown": 1}),
        format_stored_encoding(layout={"features": [FEATURE | {"unknown": 1}]}),
        format_stored_encoding(layout={"features": [{"name": "a", "has_missing_indicator": True}]}),
    ],
)
def test_from_json_rejects_corrupt_encoding_and_unknown_keys(text):
    with pytest.raises(InputError, match="encoding is corrupt"):
        Encoding.from_json(text)


def test_schema_summary_has_stable_keys(write_file, make_table, prepare_data):
    prepared = prepare_data(
        write_file("data.csv", make_table() | {"id": range(60)}), ignore=("age",)
    )
    columns = {
        "city": {"kind": "categories", "categories": ["oslo", "são paulo", "zürich"]},
        "id": {"kind": "private", "holds": "identifiers"},
        "income": {"kind": "numbers", "blanks": False, "few": False},
    }
    assert prepared.dataset.get_schemas() == {
        "w0": {
            "format": "table",
            "features": {"columns": columns, "ignored": {"age": True}},
            "labels": {"classes": ["no", "yes"]},
        }
    }
