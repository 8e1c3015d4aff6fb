{{- define "kvbaton.adapters" -}}
{{- range $name, $source := .Values.model.adapters }}
{{- if $source }}
{{- $entry := dict "name" $name "base_model_name" (include "kvbaton.servedName" $) }}
{{- $source = kindIs "string" $source | ternary (dict "path" $source) $source }}
      - {{ merge $entry $source | toJson }}
{{- end }}
{{- end }}
{{- end -}}

{{- /* A router that restarts could not start with such a file. */}}
{{- $names := list }}
{{- range get (printf "adapters:%s" (include "kvbaton.forEachModel" (list . "kvbaton.adapters")) | fromYaml) "adapters" }}
{{- if has .name $names }}{{ fail (printf "two models have an adapter named %q" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvbaton.metadata" (list . "-adapters") | nindent 2 }}
data:
  adapters.yaml: |
    adapters:
    {{- include "kvbaton.forEachModel" (list . "kvbaton.adapters") }}
