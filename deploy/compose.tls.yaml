# TLS on both ports of the API. Only with this file can they be published beyond loopback.
services:
  api:
    environment:
      TINSMITH_TLS_CERT: /tls/tls.crt
      TINSMITH_TLS_KEY: /tls/tls.key
    volumes: ["${TLS_FOLDER:?set it in deploy/.env}:/tls:ro"]
    ports: !override
      - ${PUBLISH_ON:-127.0.0.1}:8700:8700
      - ${PUBLISH_ON:-127.0.0.1}:8701:8701
    healthcheck:
      # The certificate is for the public name, so it cannot be verified from inside.
      test:
        - CMD
        - python
        - -c
        - >-
          import ssl; from urllib.request import urlopen;
          urlopen('https://127.0.0.1:8700/healthz', context=ssl._create_unverified_context())
