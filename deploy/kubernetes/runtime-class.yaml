# The handler is a containerd runtime with `cgroup_writable = true`: see docs/deployment.md.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cellblock
handler: cgroup-writable
scheduling:
  nodeSelector:
    cellblock: ready
