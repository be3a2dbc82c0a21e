# A pod's sessions return 503 while it is down, so a drain evicts one pod at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cellblock
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: cellblock
