# For GPU machines with a driver for CUDA 13. This file has never been built: see docs/install.md.
FROM node:22-bookworm-slim AS node

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
COPY --from=node /usr/local /usr/local
RUN apt-get update && apt-get install -y --no-install-recommends g++ cmake ninja-build python3-pip
ENV COHORT_CUDA=13 COHORT_CACHE_DIR=/opt/cohort-cache
WORKDIR /opt/cohort
COPY . .
RUN npm run setup && npm prune --omit=dev --ignore-scripts \
  && find build -mindepth 1 -maxdepth 1 ! -name Release -exec rm -r {} +

# libtorch brings its own CUDA libraries, so this stage needs no toolkit and no Python.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04
COPY --from=node /usr/local/bin/node /usr/local/bin/node
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates ffmpeg && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/cohort-cache /opt/cohort-cache
COPY --from=build /opt/cohort /opt/cohort
ENV COHORT_CACHE_DIR=/opt/cohort-cache HF_HOME=/work/.huggingface
WORKDIR /work
ENTRYPOINT ["node", "/opt/cohort/bin/train.js"]
