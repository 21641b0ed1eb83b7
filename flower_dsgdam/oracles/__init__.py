"""Stochastic gradient oracles for minimax problems."""
