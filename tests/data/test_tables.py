import numpy as np
import pytest
from torch.testing import assert_close

from flower_dsgdam.data import SparseDataset
from flower_dsgdam.errors import InputError

ROW_INDICES = np.arange(60)
RANDOM_INTEGERS = np.random.default_rng(1).permutation(9000)[:60]


def get_features(prepared):
    return {feature.name: feature for feature in prepared.encoding.feature_schema.features}


@pytest.fixture
def write_tables(write_file):
    def write(*tables):
        paths = [write_file(f"workers/{index}.csv", table) for index, table in enumerate(tables)]
        return paths[0].parent

    return write


def test_workers_may_differ_in_column_order_and_categories(
    write_file, write_tables, make_table, prepare_data, prepare_peer_data
):
    first, second = (
        make_table(),
        make_table(30, seed=1) | {"city": ["Lima"] * 30, "label": ["no"] * 30},
    )
    pooled = write_file("pooled/all.csv", {name: first[name] + second[name] for name in first})
    directory = write_tables(first, {name.upper(): second[name] for name in reversed(second)})
    peer = prepare_peer_data(directory, train_on_all_rows=True)["w1"].result()
    assert get_features(peer)["city"].categories == ("lima", "oslo", "são paulo", "zürich")
    assert_close(
        peer.get_train_batch()[0],
        prepare_data(pooled.parent, train_on_all_rows=True).get_train_batch()[0][60:],
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ref", [f"secret-{row}" for row in ROW_INDICES]),
        ("hash", [f"{row}e{row + 40}" if row % 9 == 0 else f"secret{row}" for row in ROW_INDICES]),
        ("comments", [f"secret talk {row}" if row % 5 else "secret: none" for row in ROW_INDICES]),
        ("contact", [5_550_000 + row if row % 2 else f"secret{row}@a.org" for row in ROW_INDICES]),
        ("PatientID", [f"secret{row // 10}" for row in ROW_INDICES]),
        ("Patient", [f"secret{row // 10}" for row in ROW_INDICES]),
        ("__index_level_0__", RANDOM_INTEGERS),
        ("born", [f"19{50 + row // 10}-03-01" for row in ROW_INDICES]),
        ("n", ROW_INDICES[::-1] + 1000),
        ("Policy No.", RANDOM_INTEGERS),
        ("patient_id", RANDOM_INTEGERS // 400),
        ("card", 10**11 + RANDOM_INTEGERS * 98_765_431),
    ],
)
def test_identifiers_dates_and_free_text_are_not_sent(
    write_file, make_table, prepare_data, name, values
):
    prepared = prepare_data(write_file("data.csv", make_table() | {name: values}))
    assert set(get_features(prepared)) == {"age", "city", "income"}
    assert "secret" not in prepared.sent_text + prepared.warning_text
    assert len(prepared.sent_payloads[1].sums["sums"]) == 5
    assert name in " ".join(prepared.dataset.warnings)
    assert name.lower() in " ".join(prepared.encoding.warnings)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("salary", np.sort(RANDOM_INTEGERS) * 37 + 100_000),
        ("number of visits", RANDOM_INTEGERS),
        ("uric acid", RANDOM_INTEGERS),
        ("frequency", 10**9 + RANDOM_INTEGERS),
        ("ward_id", ["east", "west"] * 30),
        ("annual_revenue", 10**7 + RANDOM_INTEGERS * 9871),
        ("class rank", ROW_INDICES + 1),
        ("has_phone", ["yes", "no", ""] * 20),
        ("flag_email", [0, 1, ""] * 20),
    ],
)
def test_measurement_and_group_columns_are_kept(write_file, make_table, prepare_data, name, values):
    assert name in get_features(prepare_data(write_file("data.csv", make_table() | {name: values})))


def test_rare_category_is_not_sent(write_file, make_table, prepare_data):
    table = make_table() | {"city": ["Oslo"] * 51 + ["Lima"] * 5 + ["Tiny"] * 4}
    prepared = prepare_data(write_file("data.csv", table), train_on_all_rows=True)
    assert get_features(prepared)["city"].categories == ("lima", "oslo")
    assert "tiny" not in prepared.sent_text.lower()


def test_small_worker_uses_categories_of_other_workers(write_tables, make_table, prepare_data):
    small = make_table(15) | {"city": ["Oslo", *(f"village {row}" for row in range(14))]}
    prepared = prepare_data(
        write_tables(make_table(), small), train_on_all_rows=True, standardize=False
    )
    assert prepared.get_train_batch("w1")[0][:2, 1:4].tolist() == [[1, 0, 0], [0, 0, 0]]
    assert "village" not in prepared.sent_text


def test_identifier_at_one_worker_is_excluded_globally(write_tables, make_table, prepare_data):
    prepared = prepare_data(
        write_tables(
            make_table() | {"n": ROW_INDICES}, make_table(9) | {"n": ROW_INDICES[:9]}, make_table()
        )
    )
    assert "Excluded columns (identifiers at w0): 'n'." in prepared.encoding.warnings


def test_empty_column_at_one_worker_is_imputed_with_missing_indicator(
    write_tables, make_table, prepare_data
):
    directory = write_tables(make_table(), make_table() | {"age": [""] * 60})
    inputs, _ = prepare_data(directory, train_on_all_rows=True, standardize=False).get_train_batch(
        "w1"
    )
    assert inputs[0, :2].tolist() == pytest.approx([np.mean(make_table()["age"]), 1])


def test_nearly_empty_column_is_not_summed(write_tables, make_table, prepare_peer_data):
    directory = write_tables(make_table(), make_table() | {"age": [77] + [""] * 59})
    peer = prepare_peer_data(directory, train_on_all_rows=True)["w1"].result()
    assert [payload.sums["sums"][0] for payload in peer.sent_payloads[1:]] == [0, 0]
    assert peer.get_train_batch()[0][0, 0] > 0


def test_mixed_column_is_categorical_with_warning(write_file, make_table, prepare_data):
    prepared = prepare_data(
        write_file("data.csv", make_table() | {"stage": ["1", "2.0", "3a"] * 20})
    )
    assert get_features(prepared)["stage"].categories == ("1", "2", "3a")
    assert "line 4: the cell in the column 'stage' is not a number" in prepared.warning_text


def test_ordinal_column_may_be_numeric_at_one_worker(write_tables, make_table, prepare_data):
    full = make_table() | {"kids": ["0", "1", "3+"] * 20}
    directory = write_tables(full, make_table() | {"kids": [0, 1] * 30})
    inputs, _ = prepare_data(directory, train_on_all_rows=True, standardize=False).get_train_batch(
        "w1"
    )
    assert inputs[:2, -3:].tolist() == [[1, 0, 0], [0, 1, 0]]
    with pytest.raises(InputError, match="'kids' is numeric at w1 but non-numeric at w0"):
        prepare_data(write_tables(full, make_table() | {"kids": ROW_INDICES % 20}))


def test_column_conflict_error_names_workers(write_tables, make_table, prepare_peer_data):
    renamed = {name.replace("age", "years"): values for name, values in make_table().items()}
    for other_table, message in [
        (
            make_table() | {"age": ["old", "young"] * 30},
            "'age' is numeric at w0 but non-numeric at w1",
        ),
        (renamed, "'age' exists at w0 but not at w1, which has 'years' instead"),
    ]:
        for future in prepare_peer_data(write_tables(make_table(), other_table)).values():
            with pytest.raises(InputError, match=message):
                future.result()


def test_ignored_columns_are_not_read_and_may_be_missing(write_tables, make_table, prepare_data):
    directory = write_tables(make_table() | {"Extra": ["1,234"] * 60}, make_table())
    prepared = prepare_data(directory, ignore=("extra", "City"))
    assert set(get_features(prepared)) == {"age", "income"}
    assert "oslo" not in prepared.sent_text
    with pytest.raises(InputError, match="to ignore; did you mean 'city'"):
        prepare_data(directory, ignore=("extra", "citty"))


def test_table_with_only_identifiers_is_rejected(write_file, prepare_data):
    with pytest.raises(InputError, match=r"No feature column.*identifiers\): 'id'"):
        prepare_data(write_file("data.csv", {"id": ROW_INDICES, "label": ROW_INDICES % 2}))


def test_high_cardinality_column_is_stored_sparse(write_file, prepare_data):
    rows = np.arange(15_000)
    table = {"shop": [f"s{row // 5}" for row in rows], "label": rows % 2}
    train = prepare_data(write_file("data.csv", table), train_on_all_rows=True).shards.train
    assert isinstance(train, SparseDataset)
    assert (len(train.shift), len(train.values)) == (3000, 15_000)
