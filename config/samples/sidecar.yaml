# evenkeel in front of an app in the same pod. It needs no controller, and follows edits to the ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: app-proxy
data:
  evenkeel.toml: |
    admin.listen = ":9900"

    [[listener]]
    protocol = "http"
    listen = ":8080"
    upstreams = ["127.0.0.1:3000"]
    gzip = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # As a native sidecar, it starts before the app and stops after it.
      initContainers:
        - name: proxy
          restartPolicy: Always
          image: evenkeel:0.1.0
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {httpGet: {path: /readyz, port: 9900}, periodSeconds: 2}
          # The whole directory: a subPath mount never changes.
          volumeMounts: [{name: config, mountPath: /etc/evenkeel, readOnly: true}]
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      containers:
        - name: app
          image: your-app:1.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          # Requests still arrive for a moment after the pod is told to stop.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
      volumes:
        - {name: config, configMap: {name: app-proxy}}
