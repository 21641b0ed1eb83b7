"""The runtimes that host a trainer: the simulator, a peer, and the local launcher."""
