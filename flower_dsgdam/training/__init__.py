"""The trainer and its components, and the resolution of options into a `RunSpec`."""
