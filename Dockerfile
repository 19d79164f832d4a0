FROM python:3.14-slim-bookworm AS build
# For example: --build-arg EXTRAS=notion,semantic
ARG EXTRAS=notify,notion
COPY . /source
RUN python -m venv /opt/acmi-bus \
    && /opt/acmi-bus/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM python:3.14-slim-bookworm
# redis-server is for the embedded store, which the image uses when ACMI_REDIS_URL is not set.
RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/acmi-bus --shell /usr/sbin/nologin acmi-bus \
    && install -d -o acmi-bus -g acmi-bus -m 700 /var/lib/acmi-bus \
    && install -d -o acmi-bus -g acmi-bus -m 755 /run/acmi-bus
COPY --from=build /opt/acmi-bus /opt/acmi-bus
ENV PATH=/opt/acmi-bus/bin:$PATH ACMI_HOME=/var/lib/acmi-bus PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/acmi-bus
VOLUME /var/lib/acmi-bus
EXPOSE 8765
ENTRYPOINT ["acmi-bus"]
CMD ["serve", "--host", "0.0.0.0"]
