apiVersion: v1
kind: ConfigMap
metadata:
  name: cellblock
data:
  cellblock.toml: |
    listen = "0.0.0.0:8700"
    # A subdirectory, because root owns the top directory of the volume.
    data_dir = "/var/lib/cellblock/data"
    drain_s = 30

    [log]
    format = "json"

    [http]
    # One for each replica, in order.
    peers = [
      "http://cellblock-0.cellblock-pods:8700",
      "http://cellblock-1.cellblock-pods:8700",
      "http://cellblock-2.cellblock-pods:8700",
    ]
    # Add the names by which clients reach the Service, unless they end in .svc or .cluster.local.
    allowed_hosts = ["*.cellblock-pods"]
