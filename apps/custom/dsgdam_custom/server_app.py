"""The server distributes the neighbors' addresses, and writes the run directory."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from dsgdam_custom.task import Net
from flower_dsgdam import SmoothedDSGDAM

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = SmoothedDSGDAM(
        steps=config["steps"],
        algorithm=config["algorithm"],
        topology=config["topology"],
        out=config["out"] or f"runs/custom-{context.run_id}",
    )
    strategy.start(grid, ArrayRecord(Net().state_dict()), int(config["num-server-rounds"]))
