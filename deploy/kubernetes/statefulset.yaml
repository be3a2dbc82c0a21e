apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cellblock
spec:
  # Must equal the number of `peers` in the ConfigMap.
  replicas: 3
  serviceName: cellblock-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: cellblock
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cellblock
    spec:
      runtimeClassName: cellblock
      # Kubernetes allows an unmasked /proc only in a pod with its own user namespace.
      hostUsers: false
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Covers the preStop delay, drain_s, and hibernating every session.
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 8700
        runAsGroup: 8700
        fsGroup: 8700
        # Otherwise each start would change the mode of every session's files.
        fsGroupChangePolicy: OnRootMismatch
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: cellblock
      containers:
        - name: cellblock
          # Replace with the name under which you pushed the image.
          image: registry.example/cellblock:0.1.0
          ports:
            - name: http
              containerPort: 8700
          env:
            - name: CELLBLOCK_NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: CELLBLOCK_TOKEN
              valueFrom:
                secretKeyRef: {name: cellblock, key: token}
            - name: CELLBLOCK_SIGNING_KEY
              valueFrom:
                secretKeyRef: {name: cellblock, key: signing-key}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            # A jail can mount its own /proc only if no path in the container's /proc is masked.
            procMount: Unmasked
            # The runtime's default profiles deny namespaces and mounts. Load
            # deploy/apparmor/cellblock on each node. On nodes without AppArmor 4, replace these two
            # fields with `type: Unconfined`, which is not enough on Ubuntu 24.04.
            appArmorProfile:
              type: Localhost
              localhostProfile: cellblock
            seccompProfile:
              type: Localhost
              localhostProfile: cellblock.json
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # A high threshold, because a restart without hibernation loses variables.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Delays SIGTERM until the Service has stopped routing requests to this pod.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: data, mountPath: /var/lib/cellblock}
            - {name: configuration, mountPath: /etc/cellblock, readOnly: true}
      volumes:
        - name: configuration
          configMap: {name: cellblock}
  volumeClaimTemplates:
    # A block volume with ext4 or XFS. NFS cannot hold a session's virtualenv.
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
