# docker compose -f compose.yaml -f deploy/compose.gpu.yaml up --build
# It needs NVIDIA's driver and container toolkit.
x-cuda: &cuda
  build:
    args: {TORCH_INDEX: ""}

services:
  ray-head: *cuda
  trainer: *cuda
  ray-worker:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
