# Train CartPole. Every service ends by itself once the learner has finished.
#
#   docker compose -f docker/compose.yaml up --scale collector=4
#   docker compose -f docker/compose.yaml --profile tcp up     # and a collector over TCP
#   docker compose -f docker/compose.yaml --profile tcp down --volumes
name: rbserver

x-confined: &confined
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  build: { context: .., dockerfile: docker/Dockerfile, target: server }

x-worker: &worker
  <<: *confined
  build: { context: .., dockerfile: docker/Dockerfile, target: worker }
  restart: on-failure:5
  depends_on:
    server: { condition: service_healthy }

services:
  # Makes the keys that are missing. The TCP collector sees only its own.
  keygen:
    <<: *server
    command: [rbserver, keygen, /keys, collector, --out, /client-keys]
    network_mode: none
    healthcheck: { disable: true }
    volumes: [keys:/keys, client-keys:/client-keys]

  server:
    <<: *server
    command: [rbserver, serve, configs/compose.toml]
    restart: on-failure
    stop_grace_period: 1m # For its last snapshot.
    depends_on:
      keygen: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, rbserver, health, /tables]
      interval: 2s
      timeout: 5s
      retries: 5
      start_period: 30s
    volumes: [tables:/tables, snapshots:/snapshots, "keys:/keys:ro"]

  # These two map the tables, and need no network.
  collector:
    <<: *worker
    command: [python, examples/collector.py, /tables]
    network_mode: none
    volumes: [tables:/tables]

  learner:
    <<: *worker
    command: [python, examples/learner.py, /tables, --goal, "${GOAL:-450}"]
    network_mode: none
    volumes: [tables:/tables]

  tcp-collector:
    <<: *worker
    profiles: [tcp]
    command: [python, examples/collector.py, "tcp://server:5555"]
    environment:
      RBSERVER_KEY: /client-keys/collector.key
    volumes: ["client-keys:/client-keys:ro"]

volumes:
  # Shared memory for the live tables. It lasts as long as any container has it mounted.
  tables:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=256m,uid=10001,gid=10001,mode=0700
  snapshots:
  keys:
  client-keys:
