"""Communication between workers: gossip, collectives and their backends."""
