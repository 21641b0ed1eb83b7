"""Lists the keys of stored files, to compare what the code writes with format 1."""

import json

from safetensors import safe_open

from tests.compatibility.stored_runs import FIXTURES, read_json, read_metrics

# The keys of these mappings are worker names or labels.
DATA_KEYED_MAPPINGS = ("returned", "returned_peers", "index")


def assert_run_has_format_1_keys(run):
    """Each file has the keys of its fixture, unless it declares a later version."""
    stored_directories = [path.parent for path in (FIXTURES / run.name).rglob("summary.json")]
    assert stored_directories
    for stored_directory in stored_directories:
        actual = list_run_keys(run.root / stored_directory.relative_to(FIXTURES))
        for file, (_, expected_keys) in list_run_keys(stored_directory).items():
            format_version, actual_keys = actual[file]
            assert format_version > 1 or actual_keys == expected_keys, file


def list_run_keys(directory):
    """The format version and the keys of each file."""
    summary = read_json(directory / "summary.json")
    json_files = {
        "summary": summary,
        "metrics": read_metrics(directory),
        "topology": read_json(directory / "topology.json"),
    }
    keys = {name: (summary["format"], list_keys(value)) for name, value in json_files.items()}
    for name in ("model", "dual"):
        keys[name] = list_tensor_file_keys(directory / f"{name}.safetensors")
    if checkpoints := list(directory.glob("checkpoints/*-step-*.safetensors")):
        keys["checkpoint"] = list_tensor_file_keys(max(checkpoints))
    return keys


def list_tensor_file_keys(path):
    with safe_open(path, "pt") as file:
        tensors, file_metadata = dict.fromkeys(file.keys()), file.metadata()
    header, metadata = map(json.loads, file_metadata["flower_dsgdam"].split("\n", 1))
    if "encoding" in metadata:
        metadata["encoding"] = json.loads(metadata["encoding"])
    sections = {"file": file_metadata, "tensors": tensors, "header": header, "metadata": metadata}
    return header["version"], list_keys(sections)


def list_keys(value, prefix=""):
    """The paths of all keys in a JSON value. The elements of a list share their path."""
    keys = set()
    if isinstance(value, list):
        for element in value:
            keys |= list_keys(element, prefix)
    elif isinstance(value, dict):
        for key, element in value.items():
            keys.add(f"{prefix}/{key}")
            if key not in DATA_KEYED_MAPPINGS:
                keys |= list_keys(element, f"{prefix}/{key}")
    return keys
