{{- define "kvbaton.worker" -}}
{{- $ := .root }}
{{- $resources := (get $.Values .role).resources | default dict }}
{{- $mounted := list }}
{{- range (get $.Values .role).volumeMounts }}{{ $mounted = append $mounted (toString .mountPath | clean) }}{{ end }}
{{- if not (has "/dev/shm" $mounted) }}
# NCCL needs 1 GiB between ranks, and a container gets 64 MiB. Only what is used takes memory.
sharedMemory: 2Gi
{{- end }}
labels: {kvbaton.io/worker: "true"}
{{- $shared := $.Values.workers.args | default list }}
{{- if $.Values.workers.expertParallel }}{{ $shared = prepend $shared "--enable-expert-parallel" }}{{ end }}
args: {{ concat (list .role (printf "--host=%s" $.Values.listenAddress) "--port=8010" "--admin-port=8011" (printf "--%s-tp=%d" .role (int (get $.Values .role).ranks))) $shared | toJson }}
container:
  ports:
    - {name: control, containerPort: 8010}
    - {name: admin, containerPort: 8011}
  {{- include "kvbaton.probes" (list $ "admin" "/ready") | nindent 2 }}
{{ include "kvbaton.replica" $ }}
  {{- if or $.Values.model.enableLora ($.Values.model.adapters | default dict | values | compact) }}
  - {name: KVBATON_ENABLE_LORA, value: "true"}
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
{{- range $role := list "prefill" "decode" }}
{{- with (get $.Values $role).autoscaling }}
{{- if and .enabled (not $.Values.controller.enabled) }}{{ fail (printf "%s.autoscaling needs controller.enabled" $role) }}{{ end }}
{{- if and .enabled (not .minReplicas) }}{{ fail (printf "%s.autoscaling needs minReplicas" $role) }}{{ end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail (printf "%s.autoscaling.minReplicas exceeds maxReplicas" $role) }}{{ end }}
{{- end }}
{{- $own := include "kvbaton.worker" (dict "root" $ "role" $role) }}
{{ include "kvbaton.deployment" (dict "root" $ "role" $role "own" $own) }}
---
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
{{- /* One for both roles: either can serve alone, and one of each must not go together. */}}
{{- $workers := include "kvbaton.selector" . | fromYaml | merge (dict "kvbaton.io/worker" "true") }}
{{- include "kvbaton.budget" (list . "workers" .Values.workers.disruptionBudget $workers) }}
---
{{- end }}

{{- include "kvbaton.forEachModel" (list . "kvbaton.workers") }}
