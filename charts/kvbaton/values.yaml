# docs/values.md describes every value.

nameOverride: ""
fullnameOverride: ""
commonLabels: {}

image:
  repository: kvbaton
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: ""
  servedName: ""
  toolCallParser: auto
  reasoningParser: auto
  maxLen: 0
  hfOverrides: {}
  activationDtype: auto
  kvDtype: auto
  adapters: {}
  enableLora: false
  volume: {}
  cache: {}
  hub:
    endpoint: ""
    offline: false
    existingSecret: ""
    key: token

extraModels: {}

apiKey:
  existingSecret: ""
  key: key

tenants:
  existingSecret: ""
  key: tenants.yaml

# The Secret holds the URL of a PostgreSQL database. Without one, no response is stored.
store:
  existingSecret: ""
  key: url
  retentionDays: 30
  maxResponseMiB: 64
  maxTenantMiB: 0

# Where workers find a prefix that their own KV pool lacks.
prefixCache:
  fetchFromPeers: true
  hostGiB: 0
  disk:
    volume: {}
    sizeGiB: 16

audits:
  rate: 0

allowedOrigins: []

clusterToken:
  existingSecret: ""
  key: token

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# proxy.yaml has the paths that these two publish, and the Ingress's annotations for streams.
ingress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []
  tls: []

httpRoute:
  enabled: false
  annotations: {}
  parentRefs: []
  hostnames: []
  rules: []
  timeout: 1h

inferencePool:
  enabled: false
  endpointPickerRef: {name: "", port: 9002, failureMode: FailOpen}

# For routers and workers. With `create: true` or any annotation, the chart makes the account.
serviceAccount:
  name: ""
  annotations: {}
  automount: false

extraObjects: []

targets:
  firstTokenSeconds: 5
  tokenGapSeconds: 0.25

monitoring:
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
    annotations: {}
  podMonitor: {enabled: false, interval: 10s}
  alerts: {enabled: false, except: []}
  labels: {}
  otlpEndpoint: ""

listenAddress: 0.0.0.0
logLevel: info
logFormat: json
startupTimeoutSeconds: 3600
terminationGracePeriodSeconds: 630
drain:
  timeoutSeconds: 600
  routerDelaySeconds: 5

networkPolicy:
  enabled: true
  apiFrom: []
  adminFrom:
    - podSelector: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# For workers of every role. Flags that change the fingerprint belong here.
workers:
  args: []
  expertParallel: false
  disruptionBudget: {enabled: true, maxUnavailable: 1}

router:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  minReadySeconds: 3
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

prefill:
  replicas: 1
  ranks: 1
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}
  resources:
    requests: {cpu: 250m, memory: 1536Mi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 35

decode:
  replicas: 1
  ranks: 1
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}
  resources:
    requests: {cpu: 250m, memory: 1536Mi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 35

mixed:
  replicas: 0
  ranks: 1
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}
  resources:
    requests: {cpu: 250m, memory: 1536Mi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 35

controller:
  enabled: true
  serviceAccount: {create: true, name: "", annotations: {}}
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 192Mi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: false, maxUnavailable: 1}
  wedgedTimeoutSeconds: 30
  autoscaling: {startupSeconds: 120, windowSeconds: 120}
  nodes:
    enabled: false
    terminationTaints:
      - cloud.google.com/impending-node-termination
      - aws-node-termination-handler/spot-itn
      - node.cloudprovider.kubernetes.io/shutdown
