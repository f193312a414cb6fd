{{- $name := include "evenkeel.name" . }}
{{- $watched := .Values.watchNamespace }}
{{- $kind := ternary "ClusterRole" "Role" (empty $watched) }}
{{- $role := printf "%s:controller" (include "evenkeel.clusterName" .) }}
{{- $account := include "evenkeel.serviceAccountName" . | quote }}
{{- if include "evenkeel.createsServiceAccount" . }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "evenkeel.commonLabels" . }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations: {{ include "evenkeel.strings" (list .) }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $role | quote }}
  {{- with $watched }}
  namespace: {{ quote . }}
  {{- end }}
  {{- include "evenkeel.commonLabels" . }}
rules: {{ (.Files.Get "rbac/controller.yaml" | fromYaml).rules | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role | quote }}
  {{- with $watched }}
  namespace: {{ quote . }}
  {{- end }}
  {{- include "evenkeel.commonLabels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role | quote }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-leader
  namespace: {{ .Release.Namespace | quote }}
  {{- include "evenkeel.commonLabels" . }}
rules: {{ (.Files.Get "rbac/leader.yaml" | fromYaml).rules | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-leader
  namespace: {{ .Release.Namespace | quote }}
  {{- include "evenkeel.commonLabels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-leader}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ .Release.Namespace | quote }}}]
{{- if .Values.aggregateRoles }}
{{- range .Files.Get "rbac/tenants.yaml" | splitList "\n---" }}
{{- $tenant := fromYaml . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" (include "evenkeel.clusterName" $) (trimPrefix "evenkeel-" $tenant.metadata.name) | quote }}
  labels: {{ include "evenkeel.strings" (list $.Values.commonLabels $tenant.metadata.labels) }}
rules: {{ toJson $tenant.rules }}
{{- end }}
{{- end }}
