# Build from the repository's root: docker build --file deploy/Dockerfile --tag paceline .
FROM python:3.11-slim-bookworm AS base

# A stage of its own, so that a change elsewhere in pyproject.toml does not install them again.
FROM base AS dependencies
COPY pyproject.toml ./
RUN python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /dependencies.txt

FROM base

# Empty for PyPI's torch, which comes with CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/paceline/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0

# Without the file in its home, a Ray head asks the cloud providers' metadata addresses who it is.
RUN useradd --create-home --uid 10001 paceline \
    && install -d -o paceline /runs /secrets /project \
    && echo '{}' > /home/paceline/ray_bootstrap_config.yaml

# The learner compiles its updates.
RUN command -v g++ || (apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists)

# Dependencies first, so that a change to the source leaves these layers cached.
WORKDIR /src
COPY --from=dependencies /dependencies.txt ./
COPY constraints.txt ./
RUN python3 -m venv /opt/paceline \
    && pip install ${TORCH_INDEX:+--extra-index-url $TORCH_INDEX} -c constraints.txt -r dependencies.txt "ray[default]"
COPY deploy/project/requirements.txt ./
RUN pip install -c constraints.txt -r requirements.txt

COPY pyproject.toml README.md LICENSE ./
COPY protos protos
COPY core core
COPY replay replay
COPY actors actors
COPY learner learner
COPY driver driver
COPY deploy/ray-node ./
RUN pip wheel --no-deps --wheel-dir dist . \
    && pip install --no-deps --force-reinstall dist/*.whl \
    && install ray-node /opt/paceline/bin/
COPY deploy/project /project

USER 10001
WORKDIR /project
CMD ["paceline", "--help"]
