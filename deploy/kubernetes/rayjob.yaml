# For KubeRay 1.7. Put your own image, built from deploy/Dockerfile, in both places below.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: paceline
spec:
  # Each retry builds a new cluster, in which --resume carries the run on from the volume.
  entrypoint: >-
    paceline train apex_ddpg-pendulum total_steps=1e6 num_workers=3 ray_address=auto
    learner_resources='{CPU: 2}' shard_resources='{CPU: 1}' worker_resources='{CPU: 1}'
    placement_timeout_s=600 metrics_host=0.0.0.0 metrics_port=9464 --out /runs/first --resume
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", object-store-memory: "100000000"}
      template:
        metadata:
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: ray-head
              image: registry.example.com/paceline:0.1.0
              env:
                # Time for a checkpoint after `ray job stop`. Ray's own is three seconds.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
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
        maxReplicas: 2
        rayStartParams: {object-store-memory: "100000000"}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: registry.example.com/paceline:0.1.0
                resources:
                  limits: {cpu: "4", memory: 8Gi}
