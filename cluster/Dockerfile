# From the repository's root: docker build --file cluster/Dockerfile --tag milbench .
# torch brings its own CUDA libraries, so the same image serves nodes with and without a GPU.
FROM python:3.14-slim-bookworm

# `ray up` needs ssh, rsync and ps; KubeRay's health checks need wget.
# Debian replaces its versions with each security update, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/milbench
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY benchmark/milbench benchmark/milbench
# The autoscaler needs boto3 on AWS.
RUN pip install --no-cache-dir --constraint constraints.txt '.[images,scanners,transformers]' 'boto3>=1.35,<2'
COPY cluster/submit.py ./

ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    MLFLOW_DISABLE_TELEMETRY=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Without that file in its home, Ray's head asks cloud metadata services where it is running.
RUN useradd --create-home --uid 1000 milbench \
    && echo '{}' > /home/milbench/ray_bootstrap_config.yaml \
    && chown milbench /home/milbench/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/milbench
CMD ["milbench", "--help"]
