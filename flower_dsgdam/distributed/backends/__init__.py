"""The implementations of `WorkerGroup`."""
