apiVersion: 1
providers:
  - name: Paceline
    type: file
    options: {path: /etc/grafana/dashboards}
