"""A hardened systemd unit for each device."""

from flower_dsgdam.deployment.fleet_file import HostConfig
from flower_dsgdam.deployment.manifests import service

_UNIT_TEMPLATE = """\
[Unit]
Description=flower_dsgdam peer {name}
Wants=network-online.target
After=network-online.target time-sync.target
StartLimitIntervalSec=0

[Service]
User=dsgdam
Environment=PATH=/opt/dsgdam/bin:/usr/local/bin:/usr/bin XDG_CACHE_HOME=%C/dsgdam
ExecStart=/usr/bin/env {command}
StateDirectory=dsgdam/{name}
CacheDirectory=dsgdam
# A peer idles after its run. Exit status 2 means invalid input, and 3 a partial run.
Restart=on-failure
RestartPreventExitStatus=2
SuccessExitStatus=3
RestartSec=15
TimeoutStopSec={stop_timeout}

CapabilityBoundingSet=
LockPersonality=yes
NoNewPrivileges=yes
PrivateTmp=yes
ProtectControlGroups=yes
ProtectHome=tmpfs
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
ProtectSystem=strict
RemoveIPC=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_NETLINK AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service
UMask=0027
{host_directives}

[Install]
WantedBy=multi-user.target
"""


def render_unit(host: HostConfig) -> str:
    # Either directive would block GPU access: ProtectClock implies a DeviceAllow list.
    device_restrictions = ["PrivateDevices=yes", "ProtectClock=yes"]
    directives = ["SupplementaryGroups=video render"] if host.has_gpu else device_restrictions
    directives += [
        f"BindReadOnlyPaths={_quote_path(path)}" for path in service.get_external_paths(host)
    ]
    if host.memory_mb:
        directives.append(f"MemoryMax={host.memory_mb}M")
    return service.HEADER + _UNIT_TEMPLATE.format(
        name=host.name,
        command=" ".join(service.build_command(host)),
        stop_timeout=service.STOP_TIMEOUT,
        host_directives="\n".join(directives),
    )


def _quote_path(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
