apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "evenkeel.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "evenkeel.controllerLabels" (list .) }}
spec:
  replicas: {{ .Values.replicas }}
  # With one replica, Helm would otherwise take an upgrade whose pod never starts for a success.
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector:
    matchLabels: {{- include "evenkeel.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "evenkeel.controllerLabels" (list . .Values.podLabels) }}
      {{- with .Values.podAnnotations }}
      annotations: {{ include "evenkeel.strings" (list .) }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "evenkeel.serviceAccountName" . | quote }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ include "evenkeel.strings" (list .) }}
      {{- end }}
      {{- range $key, $value := pick .Values "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: controller
          image: {{ include "evenkeel.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - "--admin=:9900"
            - {{ printf "--image=%s" (include "evenkeel.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.image.pullSecrets }}
            - {{ printf "--image-pull-secret=%s" . | quote }}
            {{- end }}
            {{- if .Values.allowCustomImage }}
            - --allow-custom-image
            {{- end }}
            {{- if .Values.allowHostNetwork }}
            - --allow-host-network
            {{- end }}
            {{- if .Values.allowDaemonSet }}
            - --allow-daemon-set
            {{- end }}
            {{- if .Values.allowFastPath }}
            - --allow-fast-path
            {{- end }}
            {{- with (.Values.log).level }}
            - --log-level={{ . }}
            {{- end }}
            {{- with (.Values.log).format }}
            - --log-format={{ . }}
            {{- end }}
            {{- $defaults := .Values.balancerDefaults | default dict }}
            {{- range $flag, $maps := dict
              "label" (list .Values.commonLabels $defaults.labels)
              "request" (list ($defaults.resources).requests)
              "limit" (list ($defaults.resources).limits)
            }}
            {{- range $key, $value := include "evenkeel.strings" $maps | fromJson }}
            - {{ printf "--default-%s=%s=%s" $flag $key $value | quote }}
            {{- end }}
            {{- end }}
          env:
            - {name: WATCH_NAMESPACE, value: {{ .Values.watchNamespace | quote }}}
          ports: [{name: admin, containerPort: 9900}]
          readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
