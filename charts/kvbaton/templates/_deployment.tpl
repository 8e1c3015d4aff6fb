{{/*
A role's Deployment and disruption budget. Takes the root context as `root`, the `role`, and as
`own` the YAML of what only that role has: `container`, `env`, `volumes`, `volumeMounts`, `pod`,
`sharedMemory`, the size of its /dev/shm, `diskTier`, the source of the volume at /kv-offload, and
`files`, the sources of a projected volume.
*/}}
{{- define "kvbaton.deployment" -}}
{{- $ := .root }}
{{- $role := .role }}
{{- $values := include "kvbaton.role" (list $ $role) | fromYaml }}
{{- $own := fromYaml .own }}
{{- with $own.Error }}{{ fail . }}{{ end }}
{{- $labels := include "kvbaton.selector" $ | fromYaml | merge (dict "app.kubernetes.io/component" $role) }}
{{- $common := include "kvbaton.common" $ | fromYaml }}
{{- $mounts := concat $common.volumeMounts ($own.volumeMounts | default list) }}
{{- $volumes := concat $common.volumes ($own.volumes | default list) }}
{{- with $own.sharedMemory }}
{{- $mounts = append $mounts (dict "name" "kvbaton-shm" "mountPath" "/dev/shm") }}
{{- $volumes = append $volumes (dict "name" "kvbaton-shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" .)) }}
{{- end }}
{{- with $own.diskTier }}
{{- $mounts = append $mounts (dict "name" "kvbaton-kv-offload" "mountPath" "/kv-offload") }}
{{- $volumes = append $volumes (merge (dict "name" "kvbaton-kv-offload") .) }}
{{- end }}
{{- with $own.files }}
{{- $mounts = append $mounts (dict "name" "kvbaton-files" "mountPath" "/etc/kvbaton-router" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "kvbaton-files" "projected" (dict "sources" .)) }}
{{- end }}
{{- range $theirs := $values.volumes }}
{{- range $volumes }}
{{- if eq .name $theirs.name }}{{ fail (printf "%s.volumes cannot have the name %s, which is one of the chart's volumes" $role .name) }}{{ end }}
{{- end }}
{{- end }}
{{- /* Later variables replace earlier ones: the API server refuses a name that comes twice. */}}
{{- $replaced := list }}
{{- range $values.env }}{{ $replaced = append $replaced .name }}{{ end }}
{{- $flags := concat $own.args ($values.args | default list) }}
{{- with concat $flags $replaced | join " " | regexFind "--(drain|shutdown)[-_]timeout|\\bKVBATON_(DRAIN|SHUTDOWN)_TIMEOUT\\b" }}
{{- fail (printf "set drain.timeoutSeconds instead of %s, so that the grace period is checked" .) }}
{{- end }}
{{- $env := list }}
{{- range concat $common.env ($own.env | default list) }}
{{- if not (has .name $replaced) }}{{ $env = append $env . }}{{ end }}
{{- end }}
{{- $guests := concat ($values.initContainers | default list) ($values.sidecars | default list) }}
{{- include "kvbaton.checkContainers" (list $role $guests $own.container.ports) }}
{{- $podAnnotations := $values.podAnnotations | default dict }}
{{- if $guests }}
{{- $podAnnotations = merge $podAnnotations (dict "kubectl.kubernetes.io/default-container" "kvbaton") }}
{{- end }}
{{- $replicas := include "kvbaton.replicas" (list $ $role $values) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" (list $ (printf "-%s" $role)) | nindent 2 }}
    app.kubernetes.io/component: {{ $role }}
  {{- if not $replicas }}
  annotations: {kvbaton.io/replicas: unset}
  {{- end }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  minReadySeconds: {{ int $values.minReadySeconds }}
  progressDeadlineSeconds: {{ add $.Values.startupTimeoutSeconds $.Values.terminationGracePeriodSeconds $values.minReadySeconds }}
  strategy:
    rollingUpdate: {{ toJson $values.rollingUpdate }}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ merge (dict) $labels ($own.labels | default dict) ($values.podLabels | default dict) ($.Values.commonLabels | default dict) | toJson }}
      {{- with $podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "kvbaton.pod" $ | nindent 6 }}
      {{- toYaml $own.pod | nindent 6 }}
      {{- with pick $values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "initContainers" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- if and (eq $role "router") (not (hasKey $values "topologySpreadConstraints")) }}
      # A lost node breaks its routers' streams, which another router must then resume.
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {{ toJson $labels }}}}
      {{- end }}
      containers:
        - name: kvbaton
          image: {{ include "kvbaton.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ toJson $flags }}
          # A start-up error then shows in the pod's status.
          terminationMessagePolicy: FallbackToLogsOnError
          {{- toYaml $own.container | nindent 10 }}
          env:
            {{- concat $env ($values.env | default list) | toYaml | nindent 12 }}
          {{- with $values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          resources: {{ $values.resources | default dict | toJson }}
          securityContext: {{ mergeOverwrite (deepCopy ($.Values.securityContext | default dict)) ($values.securityContext | default dict) | toJson }}
          volumeMounts:
            {{- concat $mounts ($values.volumeMounts | default list) | toYaml | nindent 12 }}
        {{- with $values.sidecars }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        {{- concat $volumes ($values.volumes | default list) | toYaml | nindent 8 }}
{{- include "kvbaton.budget" (list $ $role $values.disruptionBudget $labels) }}
{{- end }}

{{/*
Takes a role, its init containers and sidecars, and the ports of its own container. The controller
finds that container by its name, and Services, policies and the PodMonitor find its ports by theirs.
*/}}
{{- define "kvbaton.checkContainers" -}}
{{- $role := first . }}
{{- $ownPorts := last . }}
{{- range $container := index . 1 }}
{{- if eq $container.name "kvbaton" }}{{ fail (printf "%s: the container name kvbaton is taken" $role) }}{{ end }}
{{- range $port := $container.ports }}
{{- range $ownPorts }}
{{- if or (eq .name (toString $port.name)) (eq (int .containerPort) (int $port.containerPort)) }}
{{- fail (printf "%s: a port of the container %s has the name or number of kvbaton's port %s (%d)" $role $container.name .name (int .containerPort)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root context, a suffix, the budget's values and the pods' labels. */}}
{{- define "kvbaton.budget" -}}
{{- $budget := index . 2 | default dict }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvbaton.metadata" (list (first .) (printf "-%s" (index . 1))) | nindent 2 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ last . | toJson }}
{{- end }}
{{- end }}

{{- define "kvbaton.pod" -}}
# Service links would set KVBATON_PORT, which is a flag.
enableServiceLinks: false
securityContext: {{ .Values.podSecurityContext | default dict | toJson }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kvbaton.common" -}}
env:
  - {name: KVBATON_CLUSTER_TOKEN_FILE, value: /etc/kvbaton/token}
  - {name: KVBATON_DRAIN_TIMEOUT, value: "{{ int .Values.drain.timeoutSeconds }}"}
  - {name: KVBATON_LOG_LEVEL, value: {{ .Values.logLevel }}}
  - {name: KVBATON_LOG_FORMAT, value: {{ .Values.logFormat }}}
  - {name: KVBATON_FIRST_TOKEN_TARGET, value: "{{ .Values.targets.firstTokenSeconds }}"}
  - {name: KVBATON_TOKEN_GAP_TARGET, value: "{{ .Values.targets.tokenGapSeconds }}"}
volumeMounts:
  - {name: cluster-token, mountPath: /etc/kvbaton, readOnly: true}
  - {name: tmp, mountPath: /tmp}
volumes:
  # A file, unlike a variable, follows its Secret. Optional, so that the pod can say what is missing.
  - name: cluster-token
    secret:
      secretName: {{ .Values.clusterToken.existingSecret | default (include "kvbaton.fullname" .) | quote }}
      optional: true
      items: [{key: {{ quote .Values.clusterToken.key }}, path: token}]
  - {name: tmp, emptyDir: {}}
{{- end }}
