# Keeps prefixes in host memory and on a shared disk, and audits one request in a hundred.
# NOT YET RUN on GPUs. Use these values after gpu-rdma.yaml, which says what the cluster needs:
#
#   helm install demo charts/kvbaton -f charts/kvbaton/examples/gpu-rdma.yaml \
#     -f charts/kvbaton/examples/cache-tiers.yaml
prefixCache:
  hostGiB: 32
  disk:
    volume:
      persistentVolumeClaim:
        claimName: kv-cache # ReadWriteMany, with flock, and somewhat larger than sizeGiB
    sizeGiB: 900

audits:
  rate: 0.01

prefill: &worker
  resources:
    requests: {memory: 48Gi} # the worker's own 16 GiB, and hostGiB

decode: *worker

mixed: *worker
