"""Metrics that are computed over all workers."""
