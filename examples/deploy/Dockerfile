# From the top of the checkout:
#
#   docker build -f examples/deploy/Dockerfile -t braid .
#   docker run --gpus all --shm-size=4g --ulimit memlock=-1 braid braid doctor
#
# --build-arg FLAGS= builds a CPU-only image. The libraries must keep their build-time paths.
FROM mambaorg/micromamba:2-debian12-slim AS build
USER root
ARG FLAGS=--cuda
ENV BRAID_CACHE=/opt/braid
COPY . /source
RUN /source/scripts/build $FLAGS --install /usr/local && mkdir /keep && mv /opt/braid/env-*/ /keep/

FROM debian:12-slim
COPY --from=build /keep /opt/braid
COPY --from=build /usr/local /usr/local
# Enroot, under Slurm's Pyxis, mounts the driver only if these are set.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["braid", "--help"]
