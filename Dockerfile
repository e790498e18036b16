ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

COPY pyproject.toml constraints.txt README.md /src/
COPY hasched /src/hasched
COPY raft /src/raft
COPY storage /src/storage
COPY soak /src/soak
RUN python3 -m venv /opt/hasched \
    && /opt/hasched/bin/pip install --no-cache-dir -c /src/constraints.txt /src \
    && rm -r /src \
    && useradd --uid 10001 --create-home hasched \
    && install -d -o hasched -g hasched -m 700 /data
COPY examples/compose /opt/compose

ENV PATH=/opt/hasched/bin:$PATH
USER hasched
WORKDIR /home/hasched
CMD ["hasched", "controller", "--dir", "/data"]
