"""What a CUDA graph does, on the CPU: it records operators, and replays them without the Python."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class TracedGraph(TorchDispatchMode):
    """Replays into the tensors of the capture, with its scalars, shapes and addresses."""

    def __init__(self, device, generator_count):
        super().__init__()
        self._operations, self._backups, self._generator_count = [], {}, generator_count

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator in (aten._local_scalar_dense.default, aten.repeat_interleave.Tensor):
            raise RuntimeError("called a synchronizing operation")
        for index, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                self._back_up(args[index] if index < len(args) else kwargs[argument.name])
        # Aliases, because the oracle rebinds the `data` of parameters and buffers.
        inputs = torch.utils._pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = operator(*args, **kwargs)
        if torch.Tag.inplace_view not in operator.tags:
            outputs = [
                out.detach() if isinstance(out, Tensor) else None for out in tree_leaves(result)
            ]
            self._operations.append((operator, *inputs, outputs))
        return result

    def _back_up(self, written):
        for tensor in tree_leaves(written):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._backups:
                memory = torch.empty(0, dtype=torch.uint8).set_(storage)
                self._backups[storage.data_ptr()] = memory, memory.clone()

    def capture(self, function):
        try:
            with torch.random.fork_rng([]), self:
                function()
        finally:
            # A capture runs no kernel.
            for memory, content in self._backups.values():
                memory.copy_(content)

    @contextmanager
    def use_generator(self, index):
        self._operations.append(index)
        yield

    def run_parallel(self, tasks):
        # Any order is a valid schedule, so one that differs from the eager order tests more.
        branches, operations = [], self._operations
        for task in tasks:
            self._operations = []
            task()
            branches = self._operations + branches
        self._operations = operations + branches

    def replay(self, seeds):
        assert len(seeds) == self._generator_count
        with torch.random.fork_rng([]), torch.no_grad():
            for operation in self._operations:
                if isinstance(operation, int):
                    torch.manual_seed(seeds[operation])
                    continue
                operator, args, kwargs, outputs = operation
                results = tree_leaves(operator(*args, **kwargs))
                for output, result in zip(outputs, results, strict=True):
                    if output is not None and output.data_ptr() != result.data_ptr():
                        output.copy_(result)
