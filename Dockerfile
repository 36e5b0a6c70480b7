# A trainer; compose.yaml runs it. This image has not been built yet.
FROM python:3.11-slim
# Triton compiles its launcher with a C compiler. CUDA's libraries come with torch.
RUN apt-get update && apt-get install -y --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY . .
# cu126 for a driver before 580, or a card before Turing.
ARG TORCH_BUILD=
RUN PIP_NO_CACHE_DIR=1 scripts/setup

RUN useradd --create-home volunteer && install -d -o volunteer /data
USER volunteer
# The identity, the run's state and the model all go in the volume.
ENV XDG_DATA_HOME=/data HF_HOME=/data/huggingface NUMBA_CACHE_DIR=/data/numba PULSE_SWARM_IMAGE=1
VOLUME /data
ENTRYPOINT ["/app/.venv/bin/pulse-swarm"]
CMD ["train"]
