"""The server distributes the neighbors' addresses, and writes the run directory."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from flower_dsgdam import make_strategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    options = dict(context.run_config)
    num_rounds = int(options.pop("num-server-rounds"))
    options["out"] = options["out"] or f"runs/fair-{context.run_id}"

    strategy = make_strategy(**options)
    strategy.start(grid, initial_arrays=ArrayRecord(), num_rounds=num_rounds)
