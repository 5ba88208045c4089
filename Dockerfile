# The image of every pod in deploy/kubernetes. See docs/deployment.md.
FROM rayproject/ray:2.61.0-py314-cu130

ARG EXTRAS=avro,images,msk,text
ENV UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1

# The dependencies have a layer of their own, so that a change of code does not reinstall them.
COPY --chown=ray pyproject.toml constraints.txt README.md /home/ray/cl-runtime/
RUN cd /home/ray/cl-runtime && pip install --no-cache-dir uv && \
    uv pip install --constraints constraints.txt --requirements pyproject.toml --extra "$EXTRAS"

COPY --chown=ray cl_runtime /home/ray/cl-runtime/cl_runtime
RUN uv pip install --no-deps /home/ray/cl-runtime
