# From the repository's root: docker compose -f deploy/container/compose.yaml up --detach --wait

name: cellblock

services:
  cellblock:
    image: cellblock
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
    ports:
      - 127.0.0.1:8700:8700
    environment:
      # If it is unset, the token is /var/lib/cellblock/token in the container.
      - CELLBLOCK_TOKEN
    volumes:
      - data:/var/lib/cellblock
    read_only: true
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges:true
      # Docker's default seccomp and AppArmor profiles deny namespaces and mounts.
      - seccomp=./seccomp.json
      # On a host with AppArmor, load deploy/apparmor/cellblock first. `unconfined` is not enough
      # on Ubuntu 24.04 and later. Docker ignores this option on a host without AppArmor.
      - apparmor=${CELLBLOCK_APPARMOR_PROFILE:-cellblock}
      # A jail can mount its own /proc only if no path in the container's /proc is masked.
      - systempaths=unconfined
      # Allows a cgroup for each jail. Requires Docker 28 or later, and not rootless Docker.
      - writable-cgroups=true
    # With an init process in its cgroup, the server could not enable controllers for jails.
    init: false
    # The timeout for hibernating every session.
    stop_grace_period: 5m
    restart: unless-stopped
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8700/health"]
      interval: 10s
      start_period: 1m

volumes:
  data:
