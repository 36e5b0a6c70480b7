# PULSE_SWARM_JOIN=CODE docker compose up --detach
services:
  trainer:
    build:
      context: .
      args:
        TORCH_BUILD: ${TORCH_BUILD:-}
    command: [train, --wait, --device, "${PULSE_SWARM_DEVICE:-cuda}"]
    environment:
      PULSE_SWARM_JOIN: # needed for `up` alone
      HF_TOKEN: # passed on if it is set, for a gated model
    volumes:
      - data:/data
    restart: unless-stopped
    init: true
    # A trainer finishes its step and saves its state when it is told to stop.
    stop_grace_period: 10m
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  data:
