{{- /* Refuses the values that values.schema.json cannot refuse with a clear message. This file yields no object. */}}

{{- $defaults := .Values.balancerDefaults | default dict }}
{{- $labels := dict
  "commonLabels" .Values.commonLabels
  "podLabels" .Values.podLabels
  "nodeSelector" .Values.nodeSelector
  "balancerDefaults.labels" $defaults.labels
  "serviceMonitor.labels" (.Values.serviceMonitor).labels
  "podMonitor.labels" (.Values.podMonitor).labels
  "prometheusRule.labels" (.Values.prometheusRule).labels
}}
{{- $annotations := dict "podAnnotations" .Values.podAnnotations "serviceAccount.annotations" (.Values.serviceAccount).annotations }}
{{- $name := "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?" }}
{{- $nameRule := "at most 63 letters, digits, dashes, underscores and dots, with a letter or a digit at each end" }}
{{- $domain := "[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*" }}

{{- /* A float has lost what was typed: 1.10 has become 1.1, and an integer above 2^53 has been rounded. */}}
{{- range $group := list $labels $annotations }}
{{- range $path, $map := $group }}
{{- range $key, $value := $map }}
{{- if and (kindIs "float64" $value) (not (regexMatch "^-?[0-9]{1,15}$" (toJson $value))) }}
{{- fail (printf "%s: put the value of %s in quotes, because YAML reads it as the number %s" $path $key (toJson $value)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- range $path, $map := $labels }}
{{- range $key, $value := include "evenkeel.strings" (list $map) | fromJson }}
{{- if not (regexMatch (printf "^(%s/)?%s$" $domain $name) $key) }}
{{- fail (printf "%s: %q is not a label key, which is an optional DNS name and a slash, and then %s" $path $key $nameRule) }}
{{- end }}
{{- if not (regexMatch (printf "^(%s)?$" $name) $value) }}
{{- fail (printf "%s: %s has the value %q, but a label's value is %s" $path $key $value $nameRule) }}
{{- end }}

{{- $onController := has $path (list "commonLabels" "podLabels") }}
{{- $onBalancers := has $path (list "commonLabels" "balancerDefaults.labels") }}
{{- $selected := "" }}
{{- if and $onController (hasKey (include "evenkeel.selector" $ | fromYaml) $key) }}
{{- $selected = "the controller's pods" }}
{{- else if and $onBalancers (eq $key "app.kubernetes.io/name") (eq $value "evenkeel-controller") }}
{{- $selected = "the controller's pods" }}
{{- else if and $onBalancers (eq $key "app.kubernetes.io/managed-by") }}
{{- $selected = "the balancers' objects" }}
{{- else if and (or $onController $onBalancers) (eq $key "nginxlb") }}
{{- $selected = "a balancer's pods" }}
{{- else if and (or $onController $onBalancers) (has $key (list "pod-template-hash" "controller-revision-hash")) }}
{{- $selected = "the pods of one revision" }}
{{- else if and (eq $path "commonLabels") (hasPrefix "rbac.authorization.k8s.io/aggregate-to-" $key) }}
{{- $selected = "the roles that are added to view, edit and admin" }}
{{- end }}
{{- with $selected }}
{{- fail (printf "%s: the label %s cannot be set, because it selects %s" $path $key .) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $kind, $map := $defaults.resources }}
{{- range $key, $value := include "evenkeel.strings" (list $map) | fromJson }}
{{- if not (regexMatch "^([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$" $value) }}
{{- fail (printf "balancerDefaults.resources.%s: %s is %q, which is not a quantity such as 100m, 0.5 or 64Mi" $kind $key $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.image.digest }}
{{- if not (regexMatch "^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$" .) }}
{{- fail (printf "image.digest: %q is not a digest, such as sha256: followed by 64 hexadecimal digits" .) }}
{{- end }}
{{- end }}

{{- with (.Values.podMonitor).interval }}
{{- if not (regexMatch "^([0-9]+h)?([0-9]+m)?([0-9]+s)?([0-9]+ms)?$" (toString .)) }}
{{- fail (printf "podMonitor.interval: %v is not a duration with a unit, such as 30s or 1m" .) }}
{{- end }}
{{- end }}

{{- /* Falling back to the account `default` would give the controller's rights to every other pod in the namespace. */}}
{{- if not (or (include "evenkeel.createsServiceAccount" .) (.Values.serviceAccount).name) }}
{{- fail "serviceAccount.name is required when serviceAccount.create is false" }}
{{- end }}
