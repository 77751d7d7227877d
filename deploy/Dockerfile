# Build from the repository's root: docker build --file deploy/Dockerfile .
FROM python:3.12-slim AS build
ARG EXTRAS=serve
COPY . /source
RUN python -m venv /opt/callboard \
 && /opt/callboard/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM python:3.12-slim
ARG TEAM=examples/support
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home callboard \
 && install -d -o callboard -g callboard -m 0700 /keys /secrets /nats-config
COPY --from=build /opt/callboard /opt/callboard
COPY ${TEAM} /team
ENV PATH=/opt/callboard/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
USER 10001
WORKDIR /team
CMD ["callboard", "--help"]
