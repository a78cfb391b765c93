# Needs the KubeRay operator, and an image with tokenwire's `server` and `ray` extras; see docs/scaling.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tokenwire
spec:
  serveConfigV2: |
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - tokenwire.v1.inference_pb2_grpc.add_InferenceServiceServicer_to_server
        - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server
    applications:
      - name: tokenwire
        import_path: tokenwire.ray:application
        args:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          api_key_file: /etc/tokenwire-keys/api-keys
          num_cpus: 4
          num_gpus: 1
          autoscaling: {min_replicas: 1, max_replicas: 8}
  # KubeRay's own Service has only the HTTP port.
  serveService:
    metadata:
      name: tokenwire-ray
    spec:
      ports:
        - {name: serve, port: 8000}
        - {name: serve-grpc, port: 9000, appProtocol: grpc}
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps replicas off the head
        disable-usage-stats: "true"
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: head
              image: tokenwire-ray
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cards
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            # Or a Service named tokenwire-* would set TOKENWIRE_* variables in the pod.
            enableServiceLinks: false
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: tokenwire-ray
                env:
                  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: keys, mountPath: /etc/tokenwire-keys, readOnly: true}
            volumes:
              - name: keys
                secret: {secretName: tokenwire-keys}
