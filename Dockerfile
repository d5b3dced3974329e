# docker build -t kvtier .
# docker run --gpus all -p 127.0.0.1:8000:8000 -v kvtier:/cache --stop-timeout 35 kvtier MODEL
#
# torch's wheels bring their own CUDA libraries, so one image serves with a GPU or without.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with a C compiler when the server starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The dependencies have a layer of their own, so that a change to the code does not fetch them again.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; e = p['optional-dependencies']; print(*p['dependencies'], *e['events'], *e['s3'], *e['valkey'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .

# Models, KV pages and compiled kernels all go under /cache, and so outlive the container.
RUN useradd --create-home --uid 1000 kvtier && install -d -o kvtier -g kvtier -m 0700 /cache
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
USER 1000:1000
WORKDIR /home/kvtier

# The first start downloads the model. To serve on another port, map it with -p and leave this one.
EXPOSE 8000
HEALTHCHECK --start-period=15m --interval=15s --timeout=5s --retries=8 \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

# Anyone who can reach the published port can use the server, unless KVTIER_API_KEY is set.
ENTRYPOINT ["kvtier", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
