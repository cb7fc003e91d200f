# docker compose -f compose.yaml -f deploy/compose.simulators.yaml up
# Simulators on this machine connect to 127.0.0.1:5555, and to the next ports for further workers.
services:
  trainer:
    # The driver listens first, and then the workers. Both are here, so that one address will do.
    # No TLS, since the ports are on loopback. Leave external_tls out if you publish them wider.
    command: >-
      train ${PACELINE_TRAIN:-algorithm=ppo env=external}
      external_host=0.0.0.0 external_port=5555 external_tls=false
      'worker_resources={simulators: 1, CPU: 0}'
      ray_address=ray-head:6379 metrics_host=0.0.0.0 metrics_port=9464
      --out /runs/${PACELINE_RUN:-first} --resume
    environment:
      RAY_OVERRIDE_RESOURCES: '{"simulators": 4}'
      PACELINE_SIMULATOR_TOKEN: ${PACELINE_SIMULATOR_TOKEN:?set it to a secret, as from openssl rand -hex 32}
    ports: ["127.0.0.1:5555-5558:5555-5558"]
