# The last release's code in place of today's, for the upgrade test. The context is that release's source.
ARG BASE
FROM ${BASE}
USER 0
COPY . /earlier/
RUN pip install --quiet --no-cache-dir --disable-pip-version-check --no-deps --no-build-isolation --force-reinstall /earlier
USER 65532:65532
