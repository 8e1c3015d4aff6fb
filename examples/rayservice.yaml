# A 70B model on KubeRay, with decode workers that span two hosts of four GPUs. See docs/sharding.md.
# It needs KubeRay 1.6 or newer, an image built with DEVICE=cuda, NVIDIA's driver 580 or newer, and
# a Secret `kvbaton` with the keys KVBATON_CLUSTER_TOKEN and HF_TOKEN.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: kvbaton
spec:
  serveConfigV2: |
    applications:
      - name: llm
        import_path: kvbaton_cli.ray_serve:app
        args:
          model: meta-llama/Llama-3.3-70B-Instruct
          device: cuda
          prefill_tp: 4
          decode_tp: 8
        deployments:
          - {name: Router, num_replicas: 2}
          - {name: Prefill, num_replicas: 1}
          - {name: Decode, num_replicas: 1}
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Ray does not start without a token. With this, KubeRay makes one and gives it to every pod.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          enableServiceLinks: false # they would set KVBATON_* variables, which are flags
          containers:
            - name: ray
              image: kvbaton:0.2.0
              envFrom: [{secretRef: {name: kvbaton}}]
              env: [{name: RAY_worker_niceness, value: "0"}]
              # KubeRay's own probes need wget, which the image lacks.
              livenessProbe: &node
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                failureThreshold: 60
              readinessProbe: *node
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {disable-usage-stats: "true"}
        template:
          spec:
            enableServiceLinks: false
            terminationGracePeriodSeconds: 630
            containers:
              - name: ray
                image: kvbaton:0.2.0
                envFrom: [{secretRef: {name: kvbaton}}]
                env: [{name: RAY_worker_niceness, value: "0"}]
                livenessProbe: *node
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: 4}
