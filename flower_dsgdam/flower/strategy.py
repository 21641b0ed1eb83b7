"""Flower strategies. In a round, the nodes run many steps and then send their average model."""

from collections.abc import Callable, Iterable
from logging import INFO
from typing import Any, ClassVar, cast

from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

from flower_dsgdam.errors import InputError
from flower_dsgdam.flower.messages import SUBMIT, TRAIN, to_array_record
from flower_dsgdam.flower.server.options import StrategyOptions
from flower_dsgdam.flower.server.server_session import ServerSession
from flower_dsgdam.runtime import simulator
from flower_dsgdam.storage.saved_model import SavedModel, restore_model


class MinimaxStrategy(Strategy):
    """The base class. It takes the options of `dsgdam simulate`, in snake case or kebab case."""

    algorithm: ClassVar[str]
    """The default of the `algorithm` option."""
    uses_global_average: ClassVar[bool]
    """Whether the nodes average through the server, instead of with their neighbors."""

    def __init__(self, **options: Any) -> None:
        self._options = StrategyOptions(
            options | {"algorithm": options.get("algorithm") or self.algorithm}
        )
        self._session: ServerSession | None = None
        spec = self._options.initial_spec
        if spec.method.uses_global_average != self.uses_global_average:
            mode = "through the server" if spec.method.uses_global_average else "with neighbors"
            raise InputError(
                f"algorithm '{spec.config.algorithm}' averages {mode}, which "
                f"{type(self).__name__} does not support; use make_strategy to select the strategy."
            )

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = DEFAULT_TTL,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run `steps` steps, split evenly over `num_rounds`, which does not affect the model.

        The parameters are those of Flower's `Strategy.start`. Without `initial_arrays`, the nodes
        start from their problem's model. Raises `InputError` or `RunError` if the run fails.
        """
        config = self._options.initial_spec.config
        if not isinstance(num_rounds, int) or not 1 <= num_rounds <= config.steps:
            raise InputError(
                f"num_rounds must be an integer from 1 to steps = {config.steps}, "
                f"got {num_rounds!r}."
            )
        if train_config:
            raise InputError(
                f"train_config must be empty, got the keys {list(train_config)}; pass "
                "hyperparameters to the strategy's constructor."
            )
        if initial_arrays and config.init:
            raise InputError(
                f"Both init = '{config.init}' and initial_arrays set the initial model; omit init, "
                "or pass an empty ArrayRecord."
            )
        arrays = initial_arrays or ArrayRecord()
        with ServerSession.open(self._options, grid, num_rounds, timeout) as self._session:
            proxy = cast(Grid, _GridProxy(grid, self._session))
            return super().start(
                proxy, arrays, num_rounds, timeout, None, evaluate_config, evaluate_fn
            )

    @property
    def run(self) -> simulator.Result:
        """The result after the latest round, as `simulate` returns it. Check its `status`."""
        if not (self._session and self._session.result):
            raise InputError("No round has finished yet; call start first.")
        return simulator.Result.from_run_result(
            self._session.result, self._session.metrics_log.records
        )

    def model(self, module: nn.Module | None = None) -> SavedModel | None:
        """The latest round's model and encoding, as `load_model` returns them, or None."""
        result = self._session and self._session.result
        return restore_model(result.model, module) if result and result.model else None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send every node its neighbors' addresses and the step at which the round ends."""
        return self._require_session().build_train_requests(server_round, arrays)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the average model and the global metrics, which the nodes have computed."""
        session = self._require_session()
        model = session.aggregate_replies(replies).model
        assert model is not None
        record = session.metrics_log.records[-1]
        metrics = {name: value for name, value in record.items() if value is not None}
        return to_array_record(model.tensors), MetricRecord(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send no messages: the nodes evaluate during training."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the problem's metrics on the test rows of all nodes."""
        session = self._require_session()
        assert session.result is not None
        metrics = sorted(session.result.summary.metrics.items())
        return MetricRecord({name: value for name, value in metrics if value is not None})

    def summary(self) -> None:
        """Log the strategy's configuration."""
        spec = self._session.spec if self._session else self._options.initial_spec
        mode = "through the server" if self.uses_global_average else f"on {spec.topology}"
        log(INFO, "\t└──> %d steps of %s %s", spec.config.steps, spec.config.algorithm, mode)

    def _require_session(self) -> ServerSession:
        if self._session is None:
            raise InputError(
                f"{type(self).__name__} cannot be wrapped in another strategy, which would not "
                "receive the messages between the nodes; call its start method directly."
            )
        return self._session


class SmoothedDSGDAM(MinimaxStrategy):
    """Smoothed²-DSGDAM, or any other `algorithm` in which neighbors communicate directly.

    The server distributes addresses and certificates, and receives the average model and the
    metrics of each round.

    Parameters
    ----------
    **options
        Those of `dsgdam simulate`, such as `steps`, `topology`, `algorithm` and `out`. `topology`
        may be a networkx graph. Without `workers` or a graph of fixed size, all nodes participate.
    """

    algorithm, uses_global_average = "smoothed2-dsgdam", False


class LocalSGDA(MinimaxStrategy):
    """Local SGDA: the server averages the nodes' x and y every `local_steps` steps."""

    algorithm, uses_global_average = "local-sgda", True


class LocalSGDAPlus(MinimaxStrategy):
    """Local SGDA+: as `LocalSGDA`, with y's gradient computed at a snapshot of the averaged x."""

    algorithm, uses_global_average = "local-sgda-plus", True


def make_strategy(**options: Any) -> MinimaxStrategy:
    """Create the strategy for the `algorithm` in `options`, which may be a run config."""
    spec = StrategyOptions(options).initial_spec
    if spec.config.algorithm == LocalSGDAPlus.algorithm:
        return LocalSGDAPlus(**options)
    return LocalSGDA(**options) if spec.method.uses_global_average else SmoothedDSGDAM(**options)


class _GridProxy:
    """A `Grid` that delegates this package's train messages to `ServerSession.run_round`.

    Flower's `send_and_receive` would wait for every node, including one that has failed or that is
    blocked on a failed neighbor.
    """

    def __init__(self, grid: Grid, session: ServerSession) -> None:
        self._grid, self._session = grid, session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        if not (messages := list(messages)):
            return []
        if messages[0].metadata.message_type in (SUBMIT, TRAIN):
            return self._session.run_round(messages)
        return self._grid.send_and_receive(messages, timeout=timeout)
