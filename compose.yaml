# `docker compose up` trains on a small Ray cluster, with Grafana at http://localhost:3000.
# docs/deployment.md says how to scale it, use GPUs, connect simulators, and bring your own env.
name: paceline

x-ray-node: &ray-node
  build: {context: ., dockerfile: deploy/Dockerfile}
  init: true
  shm_size: 256mb
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN_PATH: /secrets/ray-token

services:
  ray-head:
    <<: *ray-node
    command: >-
      ray-node --head --port=6379 --node-manager-port=6380 --num-cpus=0 --include-dashboard=false
      --block
    volumes: ["secrets:/secrets"]
    restart: unless-stopped
    healthcheck: &node-is-up  # 6379 opens long before the head has finished starting
      test: [CMD, bash, -c, "</dev/tcp/$$HOSTNAME/6380"]
      interval: 5s
      start_period: 2m

  # The learners, the shards and the workers all run on these nodes.
  ray-worker:
    <<: *ray-node
    command: ray-node --address=ray-head:6379 --node-manager-port=6380 --block
    volumes: ["secrets:/secrets:ro", "./deploy/project:/project:ro,z"]
    restart: unless-stopped
    depends_on:
      ray-head: {condition: service_healthy}
    healthcheck: *node-is-up

  # A Ray driver needs a node of its own cluster beside it, so it joins as one that takes no work.
  trainer:
    <<: *ray-node
    entrypoint:
      [sh, -c, 'ray-node --address=ray-head:6379 --num-cpus=0 && exec paceline "$$@"', sh]
    command: >-
      train ${PACELINE_TRAIN:-apex_ddpg-pendulum total_steps=1e6}
      ray_address=ray-head:6379 metrics_host=0.0.0.0 metrics_port=9464
      --out /runs/${PACELINE_RUN:-first} --resume
    volumes: ["secrets:/secrets:ro", "runs:/runs", "./deploy/project:/project:ro,z"]
    restart: on-failure:10
    stop_grace_period: 2m  # for its last checkpoint
    depends_on:
      ray-worker: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.15.1
    command: --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro,z", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.3.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/paceline.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro,z
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro,z
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro,z
    restart: unless-stopped
    depends_on: [prometheus]

volumes:
  runs:
  secrets:
  prometheus:
