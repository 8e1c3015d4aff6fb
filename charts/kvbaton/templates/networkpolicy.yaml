{{- if .Values.networkPolicy.enabled }}
{{- $release := include "kvbaton.selector" . | fromYaml }}
{{- $pods := dict }}
{{- range $role := list "router" "controller" }}
{{- $_ := set $pods $role (dict "matchLabels" (merge (dict "app.kubernetes.io/component" $role) $release)) }}
{{- end }}
{{- $_ := set $pods "workers" (include "kvbaton.ofEveryModel" (list . (dict "kvbaton.io/worker" "true")) | fromYaml) }}
{{- range $role, $selector := $pods }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvbaton.metadata" (list $ (printf "-%s" $role)) | nindent 2 }}
spec:
  podSelector: {{ toJson $selector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: admin}]
      from: {{ append ($.Values.networkPolicy.adminFrom | default list) (dict "podSelector" $pods.controller) | toJson }}
    {{- if eq $role "router" }}
    - ports: [{port: api}]
      {{- with $.Values.networkPolicy.apiFrom }}
      from: {{ append . (dict "podSelector" (dict "matchLabels" $release)) | toJson }}
      {{- end }}
    {{- else if eq $role "workers" }}
    - ports: [{port: control}]
      from: [{podSelector: {{ toJson $pods.router }}}]
    # UCX picks its own ports and authenticates nobody.
    - from: [{podSelector: {{ toJson $selector }}}]
    {{- end }}
{{- end }}
{{- end }}
