apiVersion: apps/v1
kind: Deployment
metadata:
  name: evenkeel-controller
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: evenkeel-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: evenkeel-controller}
    spec:
      serviceAccountName: evenkeel-controller
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: evenkeel:0.1.0
          args: [controller, "--admin=:9900"]
          env:
            - name: RELATED_IMAGE_EVENKEEL
              value: evenkeel:0.1.0
            - name: WATCH_NAMESPACE
              value: ""
          ports: [{name: admin, containerPort: 9900}]
          readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
