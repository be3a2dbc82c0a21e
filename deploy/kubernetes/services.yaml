# For clients. Any ready pod accepts a request and forwards it to the pod that owns the session.
apiVersion: v1
kind: Service
metadata:
  name: cellblock
spec:
  selector:
    app.kubernetes.io/name: cellblock
  ports:
    - name: http
      port: 8700
      targetPort: http
---
# For traffic between pods, which must resolve each other during start-up and draining too.
apiVersion: v1
kind: Service
metadata:
  name: cellblock-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: cellblock
  ports:
    - name: http
      port: 8700
      targetPort: http
