{{- define "kvbaton.extraModelFlag" -}}
{{- if .ModelKey }}
{{- $own := .Values.model }}
{{- $flag := dict "model" $own.name "workers" (printf "%s-workers:8010" (include "kvbaton.prefix" .)) }}
{{- range $field, $value := dict "revision" $own.revision "served_model_name" $own.servedName "max_model_len" (int $own.maxLen) "hf_overrides" $own.hfOverrides "tool_call_parser" $own.toolCallParser "reasoning_parser" $own.reasoningParser }}
{{- if $value }}{{ $_ := set $flag $field $value }}{{ end }}
{{- end }}
  - {{ printf "--extra-models=%s" (toJson $flag) | quote }}
{{- end }}
{{- end }}

{{- define "kvbaton.router" -}}
{{- $tenants := .Values.tenants | default dict -}}
args:
  - router
  - "--host={{ .Values.listenAddress }}"
  - --workers={{ include "kvbaton.fullname" . }}-workers:8010
  {{- include "kvbaton.forEachModel" (list . "kvbaton.extraModelFlag") }}
# Files, unlike variables, follow their sources. So these two change with no restart.
files:
  - configMap: {name: {{ include "kvbaton.fullname" . }}-adapters}
  {{- with $tenants.existingSecret }}
  - secret: {name: {{ quote . }}, optional: true, items: [{key: {{ $tenants.key | default "tenants.yaml" | quote }}, path: tenants.yaml}]}
  {{- end }}
container:
  ports:
    - {name: api, containerPort: 8000}
    - {name: admin, containerPort: 8001}
  {{- include "kvbaton.probes" (list . "api" "/health") | nindent 2 }}
  # It takes new requests until the Service has stopped sending them.
  lifecycle:
    preStop: {exec: {command: [sleep, "{{ int .Values.drain.routerDelaySeconds }}"]}}
{{ include "kvbaton.replica" . }}
  - {name: KVBATON_ROUTERS, value: "{{ include "kvbaton.fullname" . }}-routers:8001"}
  - {name: KVBATON_ADAPTERS, value: /etc/kvbaton-router/adapters.yaml}
  {{- if $tenants.existingSecret }}
  - {name: KVBATON_TENANTS, value: /etc/kvbaton-router/tenants.yaml}
  {{- end }}
  {{- $store := .Values.store | default dict }}
  {{- if $store.existingSecret }}
  - name: KVBATON_STORE
    valueFrom: {secretKeyRef: {name: {{ quote $store.existingSecret }}, key: {{ $store.key | default "url" | quote }}}}
  - {name: KVBATON_STORE_RETENTION_DAYS, value: "{{ $store.retentionDays | default 30 }}"}
  - {name: KVBATON_STORE_MAX_RESPONSE_MIB, value: "{{ $store.maxResponseMiB | default 64 | int }}"}
  {{- with $store.maxTenantMiB }}
  - {name: KVBATON_STORE_MAX_TENANT_MIB, value: "{{ int . }}"}
  {{- end }}
  {{- end }}
  {{- if eq (toString (.Values.prefixCache).fetchFromPeers) "false" }}
  - {name: KVBATON_PREFIX_FETCH, value: "false"}
  {{- end }}
  {{- with (.Values.audits).rate }}
  - {name: KVBATON_AUDIT_RATE, value: "{{ . }}"}
  {{- end }}
  {{- $model := .Values.model }}
  {{- if and $model.toolCallParser (ne $model.toolCallParser "auto") }}
  - {name: KVBATON_TOOL_CALL_PARSER, value: {{ quote $model.toolCallParser }}}
  {{- end }}
  {{- if and $model.reasoningParser (ne $model.reasoningParser "auto") }}
  - {name: KVBATON_REASONING_PARSER, value: {{ quote $model.reasoningParser }}}
  {{- end }}
  {{- if (.Values.inferencePool).enabled }}
  # The endpoint picker scrapes the port to which it sends requests.
  - {name: KVBATON_METRICS_ON_API_PORT, value: "true"}
  {{- end }}
  {{- with .Values.allowedOrigins }}
  - {name: KVBATON_ALLOWED_ORIGINS, value: {{ join "\n" . | quote }}}
  {{- end }}
  {{- with .Values.router.keepAliveSeconds }}
  - {name: KVBATON_TIMEOUT_KEEP_ALIVE, value: "{{ int . }}"}
  {{- end }}
  {{- with .Values.monitoring.otlpEndpoint }}
  - {name: KVBATON_OTLP_ENDPOINT, value: {{ quote . }}}
  {{- end }}
  {{- include "kvbaton.apiKey" . | nindent 2 }}
{{- end }}

{{- define "kvbaton.apiKey" -}}
{{- with .Values.apiKey.existingSecret -}}
- name: KVBATON_API_KEY
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.apiKey.key }}}}
{{- end }}
{{- end }}

{{- /* A router could not start with these. */}}
{{- $names := list }}
{{- range include "kvbaton.forEachModel" (list . "kvbaton.servedNames") | fromYamlArray }}
{{- if has . $names }}{{ fail (printf "two models are served as %q: give one of them another model.servedName" .) }}{{ end }}
{{- $names = append $names . }}
{{- end }}
{{- include "kvbaton.deployment" (dict "root" . "role" "router" "own" (include "kvbaton.router" .)) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: api}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "-routers") | nindent 2 }}
spec:
  clusterIP: None
  # The status page also covers a router that is unready or draining.
  publishNotReadyAddresses: true
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: admin, port: 8001}
