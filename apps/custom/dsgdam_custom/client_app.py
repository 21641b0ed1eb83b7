"""Each node creates the problem and loads its local data."""

from flwr.app import Context

from dsgdam_custom.task import WorstLighting, load_data
from flower_dsgdam import make_client_app


def load(context: Context):
    config = context.node_config
    return WorstLighting(), load_data(config["partition-id"], config["num-partitions"])


app = make_client_app(load)
