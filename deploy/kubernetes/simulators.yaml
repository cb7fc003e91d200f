# Where simulators connect under env=external: a port for each worker, within the cluster alone.
apiVersion: v1
kind: Service
metadata:
  name: paceline-simulators
spec:
  selector: {app.kubernetes.io/component: paceline-trainer}
  ports:
    - {name: worker-0, port: 5555}
    - {name: worker-1, port: 5556}
    - {name: worker-2, port: 5557}
    - {name: worker-3, port: 5558}
