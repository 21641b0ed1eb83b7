# Written by `dsgdam fleet init`. Change the fleet file and run that again.
services:
  superlink:
    image: flower-dsgdam:cpu
    command:
    - flower-superlink
    - --host=127.0.0.1
    - --port=9093
    - --ssl-ca-certfile=/srv/dsgdam/superlink/authority.pem
    - --ssl-certfile=/srv/dsgdam/superlink/certificate.pem
    - --ssl-keyfile=/srv/dsgdam/superlink/key.pem
    - --enable-supernode-auth
    - --database=/var/lib/dsgdam/superlink.db
    - --disable-runtime-dependency-installation
    user: ${DSGDAM_UID:-1000}:${DSGDAM_GID:-1000}
    network_mode: host
    restart: unless-stopped
    init: true
    stop_grace_period: '120s'
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: ../operator/superlink
      target: /srv/dsgdam/superlink
      read_only: true
    - type: volume
      source: state-superlink
      target: /var/lib/dsgdam
  gate:
    image: flower-dsgdam:cpu
    command:
    - dsgdam
    - fleet
    - gate
    - /srv/dsgdam/superlink
    - --listen=127.0.0.1:8000
    user: ${DSGDAM_UID:-1000}:${DSGDAM_GID:-1000}
    network_mode: host
    restart: unless-stopped
    init: true
    stop_grace_period: '120s'
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: ../operator/superlink
      target: /srv/dsgdam/superlink
      read_only: true
    - type: volume
      source: state-gate
      target: /var/lib/dsgdam
  supernode-alpha:
    image: flower-dsgdam:cpu
    command:
    - flower-supernode
    - --superlink=127.0.0.1:8000
    - --root-certificates=/srv/dsgdam/alpha/authority.pem
    - --auth-supernode-private-key=/srv/dsgdam/alpha/supernode-key.pem
    - --node-config=/srv/dsgdam/alpha/supernode.toml
    - --port=9094
    user: ${DSGDAM_UID:-1000}:${DSGDAM_GID:-1000}
    network_mode: host
    restart: unless-stopped
    init: true
    stop_grace_period: '120s'
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: ../alpha
      target: /srv/dsgdam/alpha
      read_only: true
    - type: volume
      source: state-supernode-alpha
      target: /var/lib/dsgdam
  supernode-beta:
    image: flower-dsgdam:cpu
    command:
    - flower-supernode
    - --superlink=127.0.0.1:8000
    - --root-certificates=/srv/dsgdam/beta/authority.pem
    - --auth-supernode-private-key=/srv/dsgdam/beta/supernode-key.pem
    - --node-config=/srv/dsgdam/beta/supernode.toml
    - --port=9095
    user: ${DSGDAM_UID:-1000}:${DSGDAM_GID:-1000}
    network_mode: host
    restart: unless-stopped
    init: true
    stop_grace_period: '120s'
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: ../beta
      target: /srv/dsgdam/beta
      read_only: true
    - type: volume
      source: state-supernode-beta
      target: /var/lib/dsgdam
  supernode-gamma:
    image: flower-dsgdam:cpu
    command:
    - flower-supernode
    - --superlink=127.0.0.1:8000
    - --root-certificates=/srv/dsgdam/gamma/authority.pem
    - --auth-supernode-private-key=/srv/dsgdam/gamma/supernode-key.pem
    - --node-config=/srv/dsgdam/gamma/supernode.toml
    - --port=9096
    user: ${DSGDAM_UID:-1000}:${DSGDAM_GID:-1000}
    network_mode: host
    restart: unless-stopped
    init: true
    stop_grace_period: '120s'
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: ../gamma
      target: /srv/dsgdam/gamma
      read_only: true
    - type: volume
      source: state-supernode-gamma
      target: /var/lib/dsgdam
volumes:
  state-superlink:
    name: dsgdam-local-flower-superlink
  state-gate:
    name: dsgdam-local-flower-gate
  state-supernode-alpha:
    name: dsgdam-local-flower-supernode-alpha
  state-supernode-beta:
    name: dsgdam-local-flower-supernode-beta
  state-supernode-gamma:
    name: dsgdam-local-flower-supernode-gamma
