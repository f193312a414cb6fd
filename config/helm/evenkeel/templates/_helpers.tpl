{{- /*
`helm upgrade --reuse-values` replaces values.yaml with the values of the installed chart, which may lack a key.
The templates therefore write `(.Values.log).level`, which is empty if `log` is missing.
*/}}

{{- define "evenkeel.name" -}}
{{ printf "%s-controller" (.Release.Name | trunc 52 | trimSuffix "-") }}
{{- end }}

{{- /* Cluster-wide names have the namespace too, so that two releases of one name do not meet. */}}
{{- define "evenkeel.clusterName" -}}
{{ printf "%s:%s" .Release.Namespace .Release.Name }}
{{- end }}

{{- define "evenkeel.image" -}}
{{- if .Values.image.digest -}}
{{ printf "%s@%s" .Values.image.repository .Values.image.digest }}
{{- else -}}
{{ printf "%s:%s" .Values.image.repository (include "evenkeel.text" (.Values.image.tag | default .Chart.AppVersion)) }}
{{- end }}
{{- end }}

{{- define "evenkeel.serviceAccountName" -}}
{{ (.Values.serviceAccount).name | default (include "evenkeel.name" .) }}
{{- end }}

{{- /* Is "true" unless the value is false, so that a missing value means true. */}}
{{- define "evenkeel.createsServiceAccount" -}}
{{ if ne (toString (.Values.serviceAccount).create) "false" }}true{{ end }}
{{- end }}

{{- define "evenkeel.selector" -}}
app.kubernetes.io/name: evenkeel-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* Returns the labels of the controller's Deployment, pods or Service. Takes the root, and any more labels. */}}
{{- define "evenkeel.controllerLabels" -}}
{{- $root := first . -}}
{{ include "evenkeel.strings" (concat (list $root.Values.commonLabels) (rest .) (list (include "evenkeel.selector" $root | fromYaml))) }}
{{- end }}

{{- /* Returns the `labels` line of an object that has no labels of its own, or nothing. */}}
{{- define "evenkeel.commonLabels" -}}
{{- with .Values.commonLabels }}
  labels: {{ include "evenkeel.strings" (list .) }}
{{- end }}
{{- end }}

{{- /* Merges a list of maps into one JSON object of strings. A later map wins, and a null is skipped. */}}
{{- define "evenkeel.strings" -}}
{{- $merged := dict }}
{{- range . }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $merged $key (include "evenkeel.text" $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $merged }}
{{- end }}

{{- /* Prints a scalar. Helm reads a number in a values file as a float, and `toString` would give 20260101 an exponent. */}}
{{- define "evenkeel.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}
