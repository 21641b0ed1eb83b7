"""The oracle for small models: one forward and one backward pass for all workers and points."""

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT, BatchKey, Pair, WeightedPoint
from flower_dsgdam.oracles.autograd import LoopedOracle
from flower_dsgdam.oracles.base import OracleInputs
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.problems.problem import MAX_MICROBATCH_ELEMENTS

MAX_VMAP_PARAMETERS = 100_000
MAX_VMAP_ELEMENTS = 1 << 23


class VmapOracle(LoopedOracle):
    """Batches of unequal or very large size fall back to the loop."""

    def __init__(self, inputs: OracleInputs) -> None:
        super().__init__(inputs)
        module = inputs.module
        indices = {parameter: index for index, parameter in enumerate(module.trainable_parameters)}
        # Each layer once: `functional_call` cannot restore a layer that it got under two names.
        self._parameter_indices = {
            name: indices[parameter]
            for path, layer in module.named_modules()
            for name, parameter in layer.named_parameters(path, False, remove_duplicate=False)
            if parameter in indices
        }

    @staticmethod
    def supports(module: MinimaxModule) -> bool:
        is_small = sum(module.parameter_sizes) <= MAX_VMAP_PARAMETERS
        # vmap concatenates the workers' tables, and then freezes only the first one's padding row.
        has_padding_index = any(
            isinstance(layer, nn.Embedding) and layer.padding_idx is not None
            for layer in module.modules()
        )
        has_buffers = module.get_flat_buffers().numel() > 0
        # Batched convolutions are grouped ones, which are slower than the loop on a CPU.
        return is_small and not (has_buffers or module.has_convolutions or has_padding_index)

    def dry_run(self) -> None:
        """Raises if vmap rejects the loss, or if the loop's checks would."""
        point, batch = self.module.get_flat_parameters(), self.draw(0, 2, stream=1)
        z = self.allocate_parameters() + point
        with self._autocast(), self.measurement_mode():
            self.add_fields(torch.zeros_like(z), batch, (UNIT_WEIGHT, z))
        with self.measurement_mode():
            rows = self._open_batch(batch)(0, slice(None))
            self._compute_gradients(self._compute_loss(0, point, rows))

    def _add_fields(self, total: Tensor, batch: BatchKey, terms: tuple[WeightedPoint, ...]) -> None:
        row_counts = self.sampler.get_batch_sizes(batch)
        max_rows = self.microbatch_size * MAX_VMAP_ELEMENTS // MAX_MICROBATCH_ELEMENTS
        if min(row_counts) < max(row_counts) or sum(row_counts) > max_rows:
            return super()._add_fields(total, batch, terms)
        rows = self._launcher.load_batch(batch, self._load_rows)
        if len(terms) > 1 or self._launcher.uses_static_buffers:
            rows = tuple(torch.cat([tensor] * len(terms)) for tensor in rows)
        points = torch.cat([point for _, point in terms]).requires_grad_()
        with torch.enable_grad(), self._autocast():
            parameters = self.module.unflatten_parameters(points)
            loss_sum = vmap(self._compute_functional_loss)(*parameters, *rows).sum()
        gradients = torch.autograd.grad(loss_sum, points)[0].view(len(terms), *total.shape)
        for (weight, _), gradient in zip(terms, gradients.mul_(self.weights), strict=True):
            total.addcmul_(gradient, self.rate(Pair(weight.x, -weight.y)))
        return None

    def _compute_functional_loss(self, *tensors: Tensor) -> Tensor:
        """Takes the parameters and then the batch, flat, since vmap unpacks nested ones slowly."""
        parameters = {name: tensors[index] for name, index in self._parameter_indices.items()}
        rows = tensors[len(self.module.trainable_parameters) :]
        loss: Tensor = functional_call(self.module, parameters, (rows,), tie_weights=False)
        return loss
