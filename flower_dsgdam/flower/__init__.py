"""Strategies and a client app for Flower. No other part of the package imports flwr."""
