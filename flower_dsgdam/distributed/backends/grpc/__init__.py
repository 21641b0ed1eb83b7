"""The backend for peers in separate processes, connected by gRPC streams with mutual TLS."""

import os

# gRPC reads these process-wide settings once, when it initializes, and has no channel option for
# them. They are set on import because callers of the Python API pass through no entry point.

# The default resolver (c-ares) cannot resolve mDNS `.local` names.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
# Otherwise gRPC logs every failed TLS handshake, once per second. The backend logs the cause once.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
