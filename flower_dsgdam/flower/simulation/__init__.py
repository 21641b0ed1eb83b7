"""Background workers for Flower's simulation runtime."""
