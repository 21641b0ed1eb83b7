"""A run's options, the classes that they name, and its fingerprint."""
