{{/* Short enough for the longest suffix within 63 characters. A longer name ends in its hash. */}}
{{- define "kvbaton.name" -}}
{{- $name := contains "kvbaton" .Release.Name | ternary .Release.Name (printf "%s-kvbaton" .Release.Name) | replace "." "-" }}
{{- /* A Service's name must start with a letter. */}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "kvbaton-%s" (replace "." "-" .Release.Name) }}{{ end }}
{{- if gt (len $name) 52 }}{{ trunc 43 $name }}-{{ sha256sum $name | trunc 8 }}{{ else }}{{ $name }}{{ end }}
{{- end }}

{{/* The same for the first model. For another, in a context from kvbaton.forEachModel, it has the key. */}}
{{- define "kvbaton.prefix" -}}
{{- $name := include "kvbaton.name" . }}
{{- with .ModelKey }}{{ $name = printf "%s-%s" $name . }}{{ end }}
{{- if gt (len $name) 52 }}{{ trunc 43 $name }}-{{ sha256sum $name | trunc 8 }}{{ else }}{{ $name }}{{ end }}
{{- end }}

{{/* A Deployment's selector cannot change, so another model's pods differ in a label that the first's have. */}}
{{- define "kvbaton.selector" -}}
{{- with .ModelKey -}}
app.kubernetes.io/name: kvbaton-model
kvbaton.io/model: {{ quote . }}
{{- else -}}
app.kubernetes.io/name: kvbaton
{{- end }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and a suffix. */}}
{{- define "kvbaton.metadata" -}}
{{- $ := first . -}}
name: {{ include "kvbaton.prefix" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "kvbaton.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The same, with more labels as a third argument. */}}
{{- define "kvbaton.labelled" -}}
{{- $metadata := include "kvbaton.metadata" (initial .) | fromYaml }}
{{- merge $metadata (dict "labels" (last . | default dict)) | toYaml }}
{{- end }}

{{- define "kvbaton.image" -}}
{{- with .Values.image }}
{{- /* A number in a values file is a float, and would print with an exponent. */}}
{{- $tag := kindIs "string" .tag | ternary .tag (int64 .tag | toString) }}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ $tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* A label selector for the pods of every model. Takes the root context and more labels. */}}
{{- define "kvbaton.ofEveryModel" -}}
matchLabels: {{ merge (dict "app.kubernetes.io/instance" (first .).Release.Name) (last .) | toJson }}
matchExpressions:
  - {key: app.kubernetes.io/name, operator: In, values: [kvbaton, kvbaton-model]}
{{- end }}
