"""Sweeps and comparisons of simulated runs."""
