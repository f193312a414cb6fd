{{- define "evenkeel.name" -}}
{{ printf "%s-controller" (.Release.Name | trunc 52 | trimSuffix "-") }}
{{- end }}

{{- /* Cluster-wide names have the namespace too, so that two releases of one name do not meet. */}}
{{- define "evenkeel.clusterName" -}}
{{ printf "%s:%s" .Release.Namespace .Release.Name }}
{{- end }}

{{- define "evenkeel.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) }}
{{- end }}

{{- define "evenkeel.selector" -}}
app.kubernetes.io/name: evenkeel-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
