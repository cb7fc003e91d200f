# docker compose -f compose.yaml -f deploy/compose.gpu.yaml up --build
# It needs NVIDIA's driver and container toolkit. Set num_learners to use several GPUs.
x-cuda: &cuda
  build:
    args: {TORCH_INDEX: ""}

services:
  ray-head: *cuda
  trainer: *cuda
  ray-worker:
    <<: *cuda
    shm_size: 1gb  # through which NCCL may join the learners
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
