"""The server side of a run under Flower."""
