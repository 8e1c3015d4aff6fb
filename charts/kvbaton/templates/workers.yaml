{{- define "kvbaton.worker" -}}
{{- $ := .root }}
{{- $values := include "kvbaton.role" (list $ .role) | fromYaml }}
{{- $resources := $values.resources | default dict }}
{{- $mounted := list }}
{{- range $values.volumeMounts }}{{ $mounted = append $mounted (toString .mountPath | clean) }}{{ end }}
{{- if not (has "/dev/shm" $mounted) }}
# NCCL needs 1 GiB between ranks, and a container gets 64 MiB. Only what is used takes memory.
sharedMemory: 2Gi
{{- end }}
{{- $disk := ($.Values.prefixCache).disk | default dict }}
{{- with $disk.volume }}
diskTier: {{ toJson . }}
{{- end }}
labels: {kvbaton.io/worker: "true"}
{{- $shared := $.Values.workers.args | default list }}
{{- if $.Values.workers.expertParallel }}{{ $shared = prepend $shared "--enable-expert-parallel" }}{{ end }}
{{- $settings := concat $shared ($values.args | default list) }}
{{- range $values.env }}{{ $settings = append $settings (toString .name) }}{{ end }}
{{- range $settings }}
{{- if regexMatch "^(--tensor[-_]parallel[-_]size|-tp|KVBATON_TENSOR_PARALLEL_SIZE)([= 0-9]|$)" . }}
{{- fail (printf "set prefill.ranks, decode.ranks or mixed.ranks instead of %s, and give each pod as many GPUs" .) }}
{{- end }}
{{- end }}
{{- $command := eq .role "prefill" | ternary "prefill" "decode" }}
{{- $own := list $command (printf "--host=%s" $.Values.listenAddress) "--port=8010" "--admin-port=8011" (printf "--%s-tp=%d" $command (int $values.ranks)) }}
{{- if eq .role "mixed" }}{{ $own = append $own "--role=mixed" }}{{ end }}
args: {{ concat $own $shared | toJson }}
container:
  ports:
    - {name: control, containerPort: 8010}
    - {name: admin, containerPort: 8011}
  {{- include "kvbaton.probes" (list $ "admin" "/ready") | nindent 2 }}
{{ include "kvbaton.replica" $ }}
  {{- if or $.Values.model.enableLora ($.Values.model.adapters | default dict | values | compact) }}
  - {name: KVBATON_ENABLE_LORA, value: "true"}
  {{- end }}
  {{- with ($.Values.prefixCache).hostGiB }}
  - {name: KVBATON_KV_HOST_GIB, value: "{{ . }}"}
  {{- end }}
  {{- if $disk.volume }}
  - {name: KVBATON_KV_OFFLOAD_DIR, value: /kv-offload}
  - {name: KVBATON_KV_OFFLOAD_GIB, value: "{{ $disk.sizeGiB | default 16 }}"}
  {{- end }}
  {{- if and (dig "requests" "cpu" "" $resources) (not (dig "limits" "cpu" "" $resources)) }}
  # With no limit to go by, each worker would start a thread for every core of the node.
  - name: KVBATON_CORES
    valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: "1"}}
  {{- end }}
  {{- if and (dig "requests" "memory" "" $resources) (not (dig "limits" "memory" "" $resources)) }}
  # Likewise, each would size its KV pool by all of the node's free memory.
  - name: KVBATON_MEMORY_REQUEST
    valueFrom: {resourceFieldRef: {resource: requests.memory, divisor: "1"}}
  {{- end }}
{{- end }}

{{- define "kvbaton.workers" -}}
{{- range $role := list "prefill" "decode" "mixed" }}
{{- $values := include "kvbaton.role" (list $ $role) | fromYaml }}
{{- with $values.autoscaling }}
{{- if and .enabled (not $.Values.controller.enabled) }}{{ fail (printf "%s.autoscaling needs controller.enabled" $role) }}{{ end }}
{{- if and .enabled (not .minReplicas) }}{{ fail (printf "%s.autoscaling needs minReplicas" $role) }}{{ end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail (printf "%s.autoscaling.minReplicas exceeds maxReplicas" $role) }}{{ end }}
{{- end }}
{{- /* Most releases have no mixed workers, and get no empty Deployment for them. */}}
{{- if or (ne $role "mixed") (ne (toString $values.replicas) "0") ($values.autoscaling).enabled }}
{{- $own := include "kvbaton.worker" (dict "root" $ "role" $role) }}
{{ include "kvbaton.deployment" (dict "root" $ "role" $role "own" $own) }}
---
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "-workers") | nindent 2 }}
spec:
  clusterIP: None
  # Routers judge workers by themselves. Waiting for probes and DNS caches would only delay them.
  publishNotReadyAddresses: true
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    kvbaton.io/worker: "true"
  ports:
    - {name: control, port: 8010}
{{- /* One for all roles: each can serve alone, and one of each must not go together. */}}
{{- $workers := include "kvbaton.selector" . | fromYaml | merge (dict "kvbaton.io/worker" "true") }}
{{- include "kvbaton.budget" (list . "workers" .Values.workers.disruptionBudget $workers) }}
---
{{- end }}

{{- include "kvbaton.forEachModel" (list . "kvbaton.workers") }}
