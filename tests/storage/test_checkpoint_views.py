import pytest
import torch

from flower_dsgdam.storage import checkpoints
from flower_dsgdam.storage.tensor_file import TensorFile


@pytest.mark.parametrize("max_async_bytes", [0, 1 << 20])
def test_checkpoint_is_unaffected_by_later_steps(monkeypatch, tmp_path, max_async_bytes):
    monkeypatch.setattr(checkpoints, "MAX_ASYNC_BYTES", max_async_bytes)
    state, manager = torch.ones(3, 4), checkpoints.CheckpointManager(tmp_path, 0)
    view = TensorFile.from_views({"state": state, "point": state[0]}, standing={"step": 1})
    assert view.tensors["state"].data_ptr() == state.data_ptr()
    manager.maybe_save(lambda: view)
    state.zero_()
    manager.wait_for_write()
    sums = {name: int(tensor.sum()) for name, tensor in manager.load_latest().tensors.items()}
    assert sums == {"state": 12, "point": 4}
