{{- if (.Values.serviceMonitor).enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "evenkeel.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "evenkeel.controllerLabels" (list .) }}
spec:
  selector: {{- include "evenkeel.selector" . | nindent 4 }}
  ports: [{name: admin, port: 9900}]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "evenkeel.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "evenkeel.strings" (list .Values.commonLabels .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "evenkeel.selector" . | nindent 6 }}
  endpoints: [{port: admin}]
{{- end }}
{{- if (.Values.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ printf "%s-balancers" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "evenkeel.strings" (list .Values.commonLabels .Values.podMonitor.labels) }}
spec:
  {{- with .Values.watchNamespace }}
  namespaceSelector: {matchNames: [{{ quote . }}]}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: evenkeel}
    matchExpressions: [{key: nginxlb, operator: Exists}]
  podTargetLabels: [nginxlb]
  podMetricsEndpoints:
    - port: admin
      {{- with .Values.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ printf "%s-alerts" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "evenkeel.strings" (list .Values.commonLabels .Values.prometheusRule.labels) }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
