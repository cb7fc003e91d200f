# For KubeRay 1.7. Put your own image, built from deploy/Dockerfile, in all three places below.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: paceline
spec:
  # Each retry builds a new cluster, in which --resume carries the run on from the volume.
  entrypoint: >-
    paceline train apex_ddpg-pendulum total_steps=1e6 num_workers=auto max_workers=16
    learner_resources='{CPU: 2}' shard_resources='{CPU: 1}' worker_resources='{CPU: 1}'
    ray_address=auto placement_timeout_s=600 metrics_host=0.0.0.0 metrics_port=9464
    --out /runs/first --resume
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    # Paceline encrypts its own calls. For Ray's, with cert-manager and the gate RayClusterMTLS:
    # tlsOptions: {enabled: true}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      # It takes no role, but for workers that ask to be where simulators connect.
      resources: {CPU: "0", simulators: "4"}
      rayStartParams: {object-store-memory: "100000000"}
      template:
        metadata:
          labels: {app.kubernetes.io/component: paceline-trainer}
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: ray-head
              image: registry.example.com/paceline:0.1.0
              env:
                # Time for a checkpoint after `ray job stop`. Ray's own is three seconds.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
                - name: PACELINE_SIMULATOR_TOKEN
                  valueFrom:
                    secretKeyRef: {name: paceline-simulators, key: token, optional: true}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: paceline-runs}
    workerGroupSpecs:
      - groupName: nodes
        replicas: 2
        minReplicas: 2
        maxReplicas: 6  # room for max_workers
        rayStartParams: {object-store-memory: "100000000"}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: registry.example.com/paceline:0.1.0
                resources:
                  limits: {cpu: "4", memory: 8Gi}
      # None is started unless the entrypoint has device=cuda. Then there is one for each learner.
      - groupName: gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {object-store-memory: "100000000"}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: registry.example.com/paceline:0.1.0  # built with TORCH_INDEX empty
                resources:
                  limits: {cpu: "2", memory: 8Gi, nvidia.com/gpu: "1"}
