"""With default options, a run reaches the model of centralized training."""

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_breast_cancer, load_svmlight_file

from flower_dsgdam import launch, load_model, simulate
from tests.support.centralized_reference import (
    compute_centralized_auc,
    fit_centralized_scorer,
    split,
    write_table,
)


@pytest.fixture(scope="module")
def real_datasets(real_data, tmp_path_factory):
    """For each dataset: its training rows, its file options, and the centralized AUC."""
    directory, datasets = tmp_path_factory.mktemp("splits"), {}
    for name, file in (("w8a", "w8a"), ("ijcnn1", "ijcnn1.bz2")):
        features, signs = load_svmlight_file(real_data / file)
        train, test = split(features.toarray(), signs > 0)
        files = {
            "data": write_libsvm(directory / name, *train),
            "test": write_libsvm(directory / f"{name}.t", *test),
        }
        datasets[name] = train, files, compute_centralized_auc(train, test)
    return datasets


def write_libsvm(path, features, positive):
    path.parent.mkdir(exist_ok=True)
    dump_svmlight_file(features, np.where(positive, 1, -1), str(path), zero_based=False)
    return path


def get_auc_by_step(result):
    return {record["step"]: record["test_auc"] for record in result.metrics}


@pytest.mark.parametrize("partition", ["iid", "label"])
def test_a9a_reaches_target_auc_in_60_steps_and_ends_near_maximum(real_data, partition):
    files = {"data": real_data / "a9a", "test": real_data / "a9a.t"}
    auc_by_step = get_auc_by_step(simulate(**files, partition=partition, eval_every=20))
    assert auc_by_step[60] >= 0.895
    assert auc_by_step[2000] >= max(auc_by_step.values()) - 0.001


@pytest.mark.parametrize("name", ["w8a", "ijcnn1"])
def test_auc_stays_near_centralized_optimum_from_step_100(real_datasets, name):
    _, files, centralized_auc = real_datasets[name]
    auc_by_step = get_auc_by_step(simulate(**files))
    assert min(auc for step, auc in auc_by_step.items() if step >= 100) >= centralized_auc - 0.005


@pytest.mark.parametrize(
    "scenario",
    [
        {"batch_size": 1, "partition": "label"},
        {"batch_size": 8, "topology": "line", "partition": "label"},
        {"batch_size": 8, "topology": "star", "partition": "dirichlet", "concentration": 0.1},
        {"local_steps": 50, "partition": "label"},
    ],
    ids=str,
)
def test_w8a_is_stable_in_difficult_configurations(real_datasets, scenario):
    _, files, centralized_auc = real_datasets["w8a"]
    summary = simulate(**files, **scenario).summary
    assert summary["test_auc"] >= centralized_auc - 0.01
    assert not summary["remarks"]


@pytest.mark.parametrize("batch_size", [8, 100])
def test_dominant_single_class_shard_is_stable(real_datasets, tmp_path, batch_size):
    (features, positive), files, centralized_auc = real_datasets["ijcnn1"]
    order = np.argsort(positive, stable=True)
    boundaries = (len(order) * np.linspace(0.91, 1, 10)[:-1]).astype(int)
    for worker, indices in enumerate(np.split(order, boundaries)):
        write_libsvm(tmp_path / "sites" / str(worker), features[indices], positive[indices])
    summary = simulate(data=tmp_path / "sites", test=files["test"], batch_size=batch_size).summary
    assert summary["test_auc"] >= centralized_auc - 0.005
    assert not summary["remarks"]


def make_ill_conditioned_table(table_type, rng, row_count=5000):
    signal = rng.normal(size=(row_count, 6))
    positive = signal @ rng.normal(size=6) + rng.normal(size=row_count) > 2.5
    features = {
        "unscaled": signal * 10.0 ** np.arange(-6, 12, 3) + 10.0 ** np.arange(-4, 14, 3),
        "heavy tails": np.c_[np.exp(1.5 * signal[:, :3]), signal[:, 3:], rng.pareto(1, row_count)],
        "constant": np.c_[signal, np.full(row_count, 7.1), np.zeros(row_count)],
        "duplicates": np.c_[signal, np.repeat(signal[:, :1], 30, axis=1)],
        "correlated": signal + 5 * rng.normal(size=(row_count, 1)),
    }[table_type]
    return features, positive


@pytest.mark.parametrize(
    "table_type",
    ["unscaled", "heavy tails", "constant", "duplicates", "correlated", "breast cancer"],
)
def test_ill_conditioned_tables_reach_centralized_optimum(tmp_path, table_type):
    if table_type == "breast cancer":
        features, benign = load_breast_cancer(return_X_y=True)
        train, test = split(features, benign == 0)
    else:
        train, test = split(*make_ill_conditioned_table(table_type, np.random.default_rng(1)))
    data, test_file = (
        write_table(tmp_path / "a.csv", *train),
        write_table(tmp_path / "b.csv", *test),
    )
    assert (
        simulate(data=data, test=test_file).summary["test_auc"]
        >= compute_centralized_auc(train, test) - 0.005
    )


def test_launched_peers_with_unequal_files_match_centralized_model(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2400, 4)) * [1, 30, 0.1, 1]
    features[2000:2300, -1] = 0
    positive = features @ [1, 0.03, -8, 1] + rng.normal(size=2400) > 2
    positive[2300:] = False
    for name, indices in (
        ("large", np.s_[:2000]),
        ("narrow", np.s_[2000:2300]),
        ("negative", np.s_[2300:]),
    ):
        write_libsvm(tmp_path / "sites" / name, features[indices], positive[indices])
    combined_file = write_libsvm(tmp_path / "all", features, positive)

    result = launch(data=tmp_path / "sites", test=combined_file, steps=500, out=tmp_path / "run")

    assert result.summary["status"] == "complete"
    actual = np.array(load_model(tmp_path / "run").predict(combined_file).scores)
    expected = fit_centralized_scorer(features, positive)(features)
    assert np.std(actual - expected) < 0.02 * np.std(expected)


def test_separable_data_gives_bounded_weights(tmp_path):
    positive = np.arange(400) % 10 == 0
    features = np.c_[positive * 1000.0, np.random.default_rng(0).normal(size=400)]
    result = simulate(data=write_table(tmp_path / "a.csv", features, positive), steps=5000)
    assert result.summary["test_auc"] == 1
    assert all(weights.abs().max() < 10 for weights in result.weights.values())


def test_signed_labels_match_binary_labels(tmp_path):
    features, positive = make_ill_conditioned_table("constant", np.random.default_rng(0), 500)
    binary, signed = (
        simulate(
            data=write_table(tmp_path / f"{negative_label}.csv", features, labels), steps=100
        ).weights
        for negative_label, labels in ((0, positive), (-1, np.where(positive, 1, -1)))
    )
    assert all(binary[name].equal(signed[name]) for name in binary)
