# Build from the repository's root:
#   docker build -f docker/Dockerfile --target server -t rbserver .

FROM python:3.11-bookworm AS wheel
WORKDIR /src
COPY pyproject.toml CMakeLists.txt README.md ./
COPY rbserver rbserver
COPY client client
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
# A new volume takes the owner and mode of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home replay \
    && install -d -o replay -g replay -m 700 /tables /snapshots /keys /client-keys
COPY --from=wheel /wheels /wheels
RUN python -m venv /opt/venv && pip install --no-cache-dir /wheels/*.whl
WORKDIR /app

# Collectors and learners. torch.compile needs a C++ compiler.
FROM base AS worker
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY requirements/demo.txt requirements.txt
RUN pip install --no-cache-dir -r requirements.txt
COPY examples examples
USER 10001:10001
CMD ["python", "examples/collector.py", "/tables"]

# No torch, and no compiler.
FROM base AS server
COPY configs configs
COPY docker/server.toml configs/compose.toml
USER 10001:10001
HEALTHCHECK --interval=5s --timeout=5s CMD ["rbserver", "health", "/tables"]
CMD ["rbserver", "serve", "--dir", "/tables", "--capacity", "1M"]
