# What a proxy in front of the routers needs. The Ingress and the HTTPRoute are made from this.

# Prefixes. /metrics, which an InferencePool turns on, is left out since it needs no key.
paths: [/v1, /tokenize, /detokenize, /health, /ready, /ping, /version]

# With an InferencePool, the endpoint picker chooses a router for these.
generationPaths: [/v1/completions, /v1/chat/completions, /v1/responses, /v1/messages]

# Each ingress controller reads its own and ignores the others. A reply that is not streamed is
# silent until it is whole. The limit on bodies is above the router's, whose refusal is JSON.
annotations:
  nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
  nginx.ingress.kubernetes.io/proxy-buffering: "off"
  nginx.ingress.kubernetes.io/proxy-body-size: 16m
  nginx.org/proxy-read-timeout: 3600s
  nginx.org/proxy-send-timeout: 3600s
  nginx.org/proxy-buffering: "false"
  nginx.org/client-max-body-size: 16m
  projectcontour.io/response-timeout: 3600s
