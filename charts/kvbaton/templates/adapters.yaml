{{- define "kvbaton.adapters" -}}
{{- range $name, $source := .Values.model.adapters }}
{{- if $source }}
{{- $entry := dict "name" $name "base_model_name" (include "kvbaton.servedName" $) }}
{{- $source = kindIs "string" $source | ternary (dict "path" $source) $source }}
      - {{ merge $entry $source | toJson }}
{{- end }}
{{- end }}
{{- end -}}

apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvbaton.metadata" (list . "-adapters") | nindent 2 }}
data:
  adapters.yaml: |
    adapters:
    {{- include "kvbaton.forEachModel" (list . "kvbaton.adapters") }}
