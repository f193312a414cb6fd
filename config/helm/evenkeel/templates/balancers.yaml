{{- range $name, $spec := .Values.balancers }}
---
apiVersion: fcloudy.com/v1alpha1
kind: NginxLB
metadata:
  name: {{ quote $name }}
  namespace: {{ $.Values.watchNamespace | default $.Release.Namespace | quote }}
  {{- include "evenkeel.commonLabels" $ }}
  # Uninstalling the controller must not take traffic down.
  annotations: {helm.sh/resource-policy: keep}
spec: {{ toJson $spec }}
{{- end }}
