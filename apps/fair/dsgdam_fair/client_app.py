"""Each node trains on the `data` of its node config, or else on a partition of the run's."""

from flower_dsgdam import make_client_app

app = make_client_app()
