"""The client side of a run under Flower."""
