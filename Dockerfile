FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package quotapool

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/quotapool /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["quotapool"]
