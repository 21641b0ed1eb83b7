"""A decentralized minimax problem with your own module, loss and data."""
