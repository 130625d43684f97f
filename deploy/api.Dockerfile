# `tinsmith api`, `beat`, `runner` and `db upgrade`, without torch. Build it from the root of a checkout.
FROM python:3.11-slim-trixie

RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[api]" \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home tinsmith

ENV PYTHONUNBUFFERED=1

# A number, because Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
WORKDIR /tmp
EXPOSE 8700 8701
ENTRYPOINT ["tinsmith"]
CMD ["api", "--host=0.0.0.0"]
