# cl-runtime on KubeRay 1.8. See docs/deployment.md.
# Edit first: the image, the zones, and the node selectors, which are Karpenter's.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cl-runtime
spec:
  entrypoint: cl-runtime run /etc/cl-runtime/model.yaml --host 0.0.0.0
  submissionMode: SidecarMode
  # If the job fails or the head is lost, a new cluster resumes from the store.
  backoffLimit: 1000
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # v1 ignores label selectors.
      idleTimeoutSeconds: 120
      env:  # A pod without capacity stays pending. Ray tries another group only after this timeout.
        - {name: RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S, value: "900"}

    headGroupSpec:  # The controller, the readers and the HTTP proxy.
      labels: {cl-role: head}
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app.kubernetes.io/instance: cl-runtime}
          annotations: &no_consolidation {karpenter.sh/do-not-disrupt: "true"}
        spec:
          serviceAccountName: cl-runtime-head
          nodeSelector: &on_demand {karpenter.sh/capacity-type: on-demand}
          containers:
            - name: ray
              image: &image registry.example.com/cl-runtime:2.61.0-py314-cu130
              envFrom: &secrets
                - secretRef: {name: cl-runtime-env}
              env:
                - {name: RAY_health_check_period_ms, value: "500"}
                - {name: RAY_health_check_timeout_ms, value: "3000"}
                - {name: RAY_health_check_failure_threshold, value: "3"}
              resources:
                limits: {cpu: "6", memory: 24Gi}
              volumeMounts:
                - {name: config, mountPath: /etc/cl-runtime, readOnly: true}
          volumes:
            - name: config
              configMap: {name: cl-runtime-config}

    workerGroupSpecs:
      - groupName: serve
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        labels: &serve {cl-role: serve, ray.io/market-type: on-demand}
        template:
          metadata: {annotations: *no_consolidation}
          spec:
            serviceAccountName: cl-runtime-worker
            nodeSelector: *on_demand
            terminationGracePeriodSeconds: 120
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                env: &drain
                  # On SIGTERM, Ray drains the node for this long. Keep it below the grace period.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  limits: {cpu: "3", memory: 6Gi}

      - groupName: serve-gpu  # Started only for a model with serving.gpus.
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        labels: *serve
        template:
          metadata: {annotations: *no_consolidation}
          spec:
            serviceAccountName: cl-runtime-worker
            nodeSelector: *on_demand
            terminationGracePeriodSeconds: 120
            tolerations: &gpu_tolerations
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers: &gpu_containers
              - name: ray
                image: *image
                envFrom: *secrets
                env: *drain
                resources:
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}

      # One training group for each market and zone. `cl-node-type` repeats the name.
      - groupName: spot-a
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        labels:
          cl-role: train
          cl-node-type: spot-a
          ray.io/market-type: spot
          ray.io/availability-zone: us-east-1a
        template:
          spec:
            serviceAccountName: cl-runtime-worker
            nodeSelector:
              karpenter.sh/capacity-type: spot
              topology.kubernetes.io/zone: us-east-1a
            terminationGracePeriodSeconds: 120
            tolerations: *gpu_tolerations
            containers: *gpu_containers

      - groupName: spot-b
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        labels:
          cl-role: train
          cl-node-type: spot-b
          ray.io/market-type: spot
          ray.io/availability-zone: us-east-1b
        template:
          spec:
            serviceAccountName: cl-runtime-worker
            nodeSelector:
              karpenter.sh/capacity-type: spot
              topology.kubernetes.io/zone: us-east-1b
            terminationGracePeriodSeconds: 120
            tolerations: *gpu_tolerations
            containers: *gpu_containers

      - groupName: on-demand-a
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        labels:
          cl-role: train
          cl-node-type: on-demand-a
          ray.io/market-type: on-demand
          ray.io/availability-zone: us-east-1a
        template:
          spec:
            serviceAccountName: cl-runtime-worker
            nodeSelector:
              karpenter.sh/capacity-type: on-demand
              topology.kubernetes.io/zone: us-east-1a
            terminationGracePeriodSeconds: 120
            tolerations: *gpu_tolerations
            containers: *gpu_containers

      - groupName: on-demand-b
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        labels:
          cl-role: train
          cl-node-type: on-demand-b
          ray.io/market-type: on-demand
          ray.io/availability-zone: us-east-1b
        template:
          spec:
            serviceAccountName: cl-runtime-worker
            nodeSelector:
              karpenter.sh/capacity-type: on-demand
              topology.kubernetes.io/zone: us-east-1b
            terminationGracePeriodSeconds: 120
            tolerations: *gpu_tolerations
            containers: *gpu_containers
