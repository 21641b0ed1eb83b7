"""The run directory, checkpoints and saved models."""
