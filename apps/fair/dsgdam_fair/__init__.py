"""Decentralized fair classification, which improves the accuracy of the worst class."""
