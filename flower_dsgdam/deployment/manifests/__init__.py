"""The systemd, Docker Compose and Kubernetes manifests that run a fleet's bundles."""
