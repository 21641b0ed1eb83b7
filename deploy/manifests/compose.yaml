# Written by `dsgdam fleet init`. Change the fleet file and run that again.
services:
  alpha:
    image: flower-dsgdam:cpu
    command:
    - dsgdam
    - peer
    - /srv/dsgdam/alpha
    - --out
    - /var/lib/dsgdam/alpha
    - --stay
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
      source: state-alpha
      target: /var/lib/dsgdam
    healthcheck:
      test:
      - CMD
      - dsgdam
      - status
      - /srv/dsgdam/alpha
      - --health
      interval: '30s'
      timeout: '25s'
      start_period: '1800s'
  beta:
    image: flower-dsgdam:cpu
    command:
    - dsgdam
    - peer
    - /srv/dsgdam/beta
    - --out
    - /var/lib/dsgdam/beta
    - --stay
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
      source: state-beta
      target: /var/lib/dsgdam
    healthcheck:
      test:
      - CMD
      - dsgdam
      - status
      - /srv/dsgdam/beta
      - --health
      interval: '30s'
      timeout: '25s'
      start_period: '1800s'
  gamma:
    image: flower-dsgdam:cpu
    command:
    - dsgdam
    - peer
    - /srv/dsgdam/gamma
    - --out
    - /var/lib/dsgdam/gamma
    - --stay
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
      source: state-gamma
      target: /var/lib/dsgdam
    healthcheck:
      test:
      - CMD
      - dsgdam
      - status
      - /srv/dsgdam/gamma
      - --health
      interval: '30s'
      timeout: '25s'
      start_period: '1800s'
volumes:
  state-alpha:
    name: dsgdam-local-alpha
  state-beta:
    name: dsgdam-local-beta
  state-gamma:
    name: dsgdam-local-gamma
