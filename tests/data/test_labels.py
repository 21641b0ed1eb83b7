import pytest
import torch

from flower_dsgdam.errors import InputError


@pytest.fixture
def write_labels(write_file):
    def write(labels, name="data.csv"):
        return write_file(name, {"x": [row / 8 for row in range(len(labels))], "label": labels})

    return write


@pytest.mark.parametrize(
    "classes",
    [("no", "yes"), ("False", "True"), ("0", "1"), ("-1", "1"), ("1", "2"), ("neg", "pos")],
)
def test_conventional_positive_label_takes_precedence_over_frequency(
    write_labels, prepare_data, classes
):
    pattern = [1, 1, 0] * 10
    prepared = prepare_data(write_labels([classes[bit] for bit in pattern]), workers=3)
    numeric = prepare_data(write_labels(pattern, "plain.csv"), workers=3)
    assert prepared.encoding.classes == classes
    assert all(map(torch.equal, prepared.get_train_batch(), numeric.get_train_batch()))
    assert not prepared.warning_text


def test_labels_ignore_case_whitespace_and_number_format(write_labels, prepare_data):
    for labels in (["Yes", " yes ", "YES", "no", "No"], ["1", "1.0", "+1", "0", "0.0"]):
        directory = write_labels(labels, "workers/a.csv").parent
        assert prepare_data(directory, train_on_all_rows=True).get_train_batch()[1].tolist() == [
            1,
            1,
            1,
            0,
            0,
        ]


def test_globally_rarer_label_is_positive(write_labels, prepare_peer_data):
    write_labels(["fraud"] * 8 + ["legal"], "workers/a.csv")
    for future in prepare_peer_data(write_labels(["legal"] * 20, "workers/b.csv").parent).values():
        assert future.result().encoding.classes == ("legal", "fraud")
        assert "rarer label, 'fraud'" in future.result().warning_text


def test_positive_list_is_one_vs_rest_and_does_not_send_other_labels(write_labels, prepare_data):
    directory = write_labels(["cat", "Dog", "emu", "fox"], "workers/a.csv").parent
    prepared = prepare_data(directory, positive="dog, fox", train_on_all_rows=True)
    assert prepared.encoding.classes == ("not Dog,fox", "Dog,fox")
    assert prepared.get_train_batch()[1].tolist() == [0, 1, 0, 1]
    assert "emu" not in prepared.sent_text


def test_multiple_negative_labels_produce_warning(write_labels, prepare_data):
    write_labels(["no", "yes"] * 6, "workers/a.csv")
    prepared = prepare_data(write_labels([0, 1] * 6, "workers/b.csv").parent, positive="yes")
    assert "'0', '1', 'no' are all negative" in prepared.warning_text


def test_positive_overrides_convention(write_labels, prepare_data):
    assert prepare_data(write_labels([0, 1] * 5), positive="0").encoding.classes == ("1", "0")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["b", "a", "c"] * 9, ("a", "b", "c")),
        ([10, 9, 2] * 9, ("2", "9", "10")),
        ([7.25, 1.5] * 9, None),
        (list(range(100, 127)), None),
    ],
)
def test_target_either_infers_classes_from_strings_and_few_integers(
    write_labels, prepare_data, labels, classes
):
    prepared = prepare_data(write_labels(labels), target="either", train_on_all_rows=True)
    assert prepared.encoding.classes == classes
    if classes is None:
        assert sorted(prepared.get_train_batch()[1].tolist()) == sorted(labels)
        assert str(labels[0]) not in prepared.sent_text


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "b", "c"] * 3, {}, "3 labels .*--positive"),
        (["sick", "well"] * 3, {"positive": "sik"}, "did you mean 'sick'"),
        (["sick", "well"] * 3, {"positive": "sick,well"}, "all labels are positive"),
        (["a", "b", "", "a"], {}, "line 4 has no label"),
        (["a", "b"] * 3, {"target": "number"}, "numeric labels"),
        ([f"name{row}" for row in range(50)], {"target": "class"}, "too many for classification"),
    ],
)
def test_invalid_labels_are_rejected(write_labels, prepare_data, labels, options, message):
    with pytest.raises(InputError, match=message):
        prepare_data(write_labels(labels), **options)


@pytest.mark.parametrize(
    ("other_labels", "message"), [(["no"], "one class only"), ([0, 1], "3 labels")]
)
def test_all_peers_raise_same_label_error(write_labels, prepare_peer_data, other_labels, message):
    write_labels(["no"] * 6, "workers/a.csv")
    futures = prepare_peer_data(write_labels(other_labels * 6, "workers/b.csv").parent).values()
    (error,) = {str(future.exception()) for future in futures}
    assert message in error


def test_unseen_test_label_is_rejected(write_labels, prepare_data):
    with pytest.raises(InputError, match=r"test\.csv has the label 'maybe'"):
        prepare_data(
            write_labels(["yes", "no"] * 5), test=write_labels(["yes", "maybe"], "test.csv")
        )
