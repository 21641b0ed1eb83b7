"""A problem's x and y as one module, whose trainable parameters are views of a flat vector."""

from collections.abc import Iterator, Mapping, Sequence
from zlib import crc32

import torch
from torch import Tensor, nn

from flower_dsgdam.data.dataset import Batch
from flower_dsgdam.errors import InputError
from flower_dsgdam.models.builtin import deepcopy_module
from flower_dsgdam.oracles.flat_buffers import FlatBuffers, copy_from_flat
from flower_dsgdam.problems.problem import Problem, format_type_or_shape
from flower_dsgdam.seeding import fork_rng


class MinimaxModule(nn.Module):
    """`forward` computes the problem's loss on a batch.

    Its state is three flat vectors: the trainable parameters (x, then y), the buffers, and the
    frozen parameters. A tied parameter appears once.
    """

    def __init__(self, problem: Problem, seed: int, device: torch.device, dtype: torch.dtype):
        super().__init__()
        _validate_problem(problem)
        x, y = _create_variables(problem, seed)
        self.problem, self.x = problem, x
        self.y: nn.Module | Tensor = y if isinstance(y, nn.Module) else nn.Parameter(y.to(dtype))
        self.to(device, dtype)

        x_parameters, y_parameters = (
            _get_trainable_parameters(variable) for variable in (self.x, self.y)
        )
        if not x_parameters:
            raise InputError(
                "The model has no trainable parameter; set requires_grad=True on at least one."
            )
        if set(x_parameters) & set(y_parameters):
            raise InputError("x and y share a parameter; assign it to only one of them.")
        self.trainable_parameters = x_parameters + y_parameters
        self.parameter_sizes = [parameter.numel() for parameter in self.trainable_parameters]
        self.x_parameter_count = len(x_parameters)
        self.x_size = sum(self.parameter_sizes[: self.x_parameter_count])
        self.y_shape = y.shape if isinstance(y, Tensor) else torch.Size([-1])
        for variable in (self.x, self.y):
            # Pretrained models often load with the root in `eval()`; that does not mean frozen.
            if isinstance(variable, nn.Module) and not variable.training:
                variable.train()
        self._training_modes = [(module, module.training) for module in self.modules()]
        self.device = device
        self.flat_buffers = FlatBuffers(self, device)
        self._project_parameters()

    def forward(self, batch: Batch) -> Tensor:
        loss = self.problem.loss(self.x, self.y, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                f"loss() must return a scalar tensor, got {format_type_or_shape(loss)}; "
                "return the mean over the batch."
            )
        return loss.reshape(())

    def check_gradient_flow(self, loss: Tensor, gradients: Sequence[Tensor | None]) -> None:
        """Reject a loss that uses the user's original module, which is never updated."""
        gradients_by_variable = {"x": gradients[: self.x_parameter_count]}
        if isinstance(self.y, nn.Module):
            gradients_by_variable["y"] = gradients[self.x_parameter_count :]
        for name, variable_gradients in gradients_by_variable.items():
            is_unused = variable_gradients and all(grad is None for grad in variable_gradients)
            if is_unused and set(_find_leaf_parameters(loss)) - set(self.trainable_parameters):
                raise InputError(
                    f"loss() has no gradient with respect to {name}, but has one for another "
                    f"module; use the argument {name} of loss(), which is a copy of what "
                    "variables() returns."
                )

    def train(self, mode: bool = True) -> "MinimaxModule":
        """Submodules that the user set to `eval()` stay in evaluation mode."""
        for module, was_training in self._training_modes:
            module.training = mode and was_training
        return self

    def load_weights(self, weights: Mapping[str, Tensor], dual: Mapping[str, Tensor]) -> None:
        """Load the model's `state_dict`, and a `dual_state_dict` if its keys and shapes match."""
        try:
            self.problem.get_model(self.x).load_state_dict(weights)
        except RuntimeError as error:
            detail = " ".join(str(error).split()[5:40]).rstrip(".")
            raise InputError(f"The initial weights do not match the model: {detail}.") from error
        expected_shapes = {name: tensor.shape for name, tensor in self.dual_state_dict().items()}
        if {name: tensor.shape for name, tensor in dual.items()} == expected_shapes:
            self.load_state_dict(dual, strict=False)
            self._project_parameters()

    def _project_parameters(self) -> None:
        """Methods that interpolate toward a projection (η < 1) need a feasible initial y."""
        point = self.get_flat_parameters()
        self.project(point[None])
        self.bind_parameters(point)

    def project(self, points: Tensor) -> Tensor:
        """Project the y of each row onto the feasible set, in place."""
        problem_class = type(self.problem)
        if (problem_class.project, problem_class.project_batched) != (
            Problem.project,
            Problem.project_batched,
        ):
            # A subclass's `project` overrides the `project_batched` of a built-in problem.
            projection_class = (
                problem_class if problem_class.project is Problem.project else Problem
            )
            ys = points[:, self.x_size :]
            with torch.no_grad():
                ys.copy_(projection_class.project_batched(self.problem, ys, self.y_shape))
        return points

    def dual_state_dict(self) -> dict[str, Tensor]:
        """The state outside the model: y, and any auxiliary variables in x."""
        model = self.problem.get_model(self.x)
        prefix = next(name for name, module in self.named_modules() if module is model) + "."
        return {
            name: tensor
            for name, tensor in self.state_dict().items()
            if not name.startswith(prefix)
        }

    def get_shape_signature(self) -> str:
        shapes = [tuple(tensor.shape) for tensor in (*self.parameters(), *self.buffers())]
        return f"{sum(self.parameter_sizes)} parameters (layout {crc32(repr(shapes).encode()):08x})"

    @property
    def is_multilayer(self) -> bool:
        """Whether x's model or y has more than one weight matrix or kernel, frozen or not."""
        variables = [self.problem.get_model(self.x), self.y]
        return any(
            sum(parameter.dim() > 1 for parameter in variable.parameters()) > 1
            for variable in variables
            if isinstance(variable, nn.Module)
        )

    @property
    def has_convolutions(self) -> bool:
        return any(isinstance(layer, nn.modules.conv._ConvNd) for layer in self.modules())

    def unflatten_parameters(self, point: Tensor) -> list[Tensor]:
        """Views of flat points, one in the shape of each trainable parameter."""
        chunks = point.split_with_sizes(self.parameter_sizes, -1)
        return [
            chunk.view(*point.shape[:-1], *parameter.shape)
            if parameter.dim()
            else chunk.squeeze(-1)
            for chunk, parameter in zip(chunks, self.trainable_parameters, strict=True)
        ]

    def get_flat_parameters(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.trainable_parameters])

    def bind_parameters(self, point: Tensor) -> None:
        """Make the parameters views into `point`."""
        for parameter, view in zip(
            self.trainable_parameters, self.unflatten_parameters(point), strict=True
        ):
            parameter.data = view

    def get_flat_buffers(self) -> Tensor:
        return self.flat_buffers.read()

    def load_flat_buffers(self, flat: Tensor) -> None:
        self.flat_buffers.load(flat)

    def get_flat_frozen_parameters(self) -> Tensor:
        empty = torch.zeros(0, dtype=torch.float64, device=self.device)
        return torch.cat([empty, *(tensor.flatten() for tensor in self._get_frozen_parameters())])

    def load_flat_frozen_parameters(self, flat: Tensor) -> None:
        copy_from_flat(self._get_frozen_parameters(), flat)

    def _get_frozen_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if not parameter.requires_grad]


def _validate_problem(problem: Problem) -> None:
    if problem.augment not in ("on", "off"):
        raise InputError(f"augment must be 'on' or 'off', got {problem.augment!r}.")


def _create_variables(problem: Problem, seed: int) -> tuple[nn.Module, nn.Module | Tensor]:
    """Copies of the problem's x and y, so that training never modifies the user's objects."""
    with fork_rng(seed):
        variables = problem.variables()
    match variables:
        case (nn.Module() as x, Tensor() as y):
            return _validate_module(deepcopy_module(x)), y.detach().clone()
        case (nn.Module() as x, nn.Module() as y):
            # One deep copy preserves a parameter that both share, so that it can be detected.
            x_copy, y_copy = deepcopy_module(nn.ModuleList([x, y]))
            return _validate_module(x_copy), _validate_module(y_copy)
    values = variables if isinstance(variables, tuple | list) else [variables]
    raise InputError(
        "variables() must return a module for x and a tensor or module for y, "
        f"got ({', '.join(type(value).__name__ for value in values)})."
    )


def _validate_module(module: nn.Module) -> nn.Module:
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(
                f"The parameter '{name}' of a lazy layer is uninitialized; "
                "call the model on a batch first."
            )
    for name, value in module.state_dict().items():
        if not _is_dense(value):
            raise InputError(
                f"The state_dict entry '{name}' must be a dense tensor to be saved; "
                "exclude it, for example with register_buffer(persistent=False)."
            )
    return module


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _find_leaf_parameters(loss: Tensor) -> Iterator[Tensor]:
    stack, visited = [loss.grad_fn], set()
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack += [next_node for next_node, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                yield leaf


def _get_trainable_parameters(variable: nn.Module | Tensor) -> list[Tensor]:
    if isinstance(variable, Tensor):
        return [variable]
    return [parameter for parameter in variable.parameters() if parameter.requires_grad]
