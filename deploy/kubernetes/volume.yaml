# Apart from the job, since deleting this deletes the runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paceline-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
