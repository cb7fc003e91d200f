# What test_containers.py lays over compose.yaml.
services:
  ray-worker:
    environment:
      # On any machine the first roles fill one node, so that more workers need another.
      RAY_OVERRIDE_RESOURCES: '{"CPU": 2}'

  # Free ports, so that your own stack can stay up.
  trainer:
    ports: !override ["127.0.0.1::5555"]
  prometheus:
    ports: !override ["127.0.0.1::9090"]
  grafana:
    ports: !override ["127.0.0.1::3000"]
