# From the top of the checkout:
#
#   docker build -f examples/deploy/Dockerfile -t braid .
#   docker run --gpus all --shm-size=4g --ulimit memlock=-1 braid braid doctor
#
# --build-arg FLAGS= makes an image for CPUs. The libraries stay where the build has put them.
FROM mambaorg/micromamba:2-debian12-slim AS build
USER root
ARG FLAGS=--cuda
ENV BRAID_CACHE=/opt/braid
COPY . /source
RUN /source/scripts/build $FLAGS --install /usr/local && mkdir /keep && mv /opt/braid/env-*/ /keep/

FROM debian:12-slim
COPY --from=build /keep /opt/braid
COPY --from=build /usr/local /usr/local
# Enroot, under Slurm's Pyxis, brings the driver in only if these ask for it.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["braid", "--help"]
