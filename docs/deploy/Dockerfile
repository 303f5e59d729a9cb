# From the top of a clone: docker build --file docs/deploy/Dockerfile --tag fleetcontrol .

FROM python:3.11-slim AS build
ARG EXTRAS=aws,kubernetes,vault
WORKDIR /source
COPY . .
RUN python -m venv /opt/fleetcontrol
RUN /opt/fleetcontrol/bin/pip install --no-cache-dir --constraint .ci/constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data fleetcontrol
RUN install --directory --owner 10001 --group 10001 --mode 700 /data
COPY --from=build /opt/fleetcontrol /opt/fleetcontrol
ENV PATH=/opt/fleetcontrol/bin:$PATH FLEETCONTROL_DATA_DIR=/data

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /data
EXPOSE 8000
# Not by urllib, which would send it to the proxy that notifications may need.
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["fleetcontrol", "serve", "--host", "0.0.0.0"]
