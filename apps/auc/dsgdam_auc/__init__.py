"""Decentralized AUC maximization."""
