"""Deploying a fleet: the fleet file, certificates, bundles, manifests and status requests."""
