# docker build -t evenkeel .                        the balancer and the controller, on scratch
# docker build -t evenkeel-nginx --target nginx .   the stand-in for the official nginx image

ARG BUILD_IMAGE=rust:1.95-bookworm
ARG SHELL_IMAGE=alpine:3.22

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
# Naming the target keeps the flags away from build scripts and macros, which cannot be static.
# Packed relocations save 0.9 MB, and need glibc 2.36 or later in the build image.
ENV RUSTFLAGS="-C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs" \
    CARGO_PROFILE_RELEASE_STRIP=symbols
# The dependencies alone, so that a change to the source does not build them again.
COPY Cargo.toml Cargo.lock ./
RUN for target in src tests/peers tests/fast_path tests/cluster tests/soak benches/side_by_side benches/parts; do \
      mkdir -p $target && echo 'fn main() {}' > $target/main.rs; \
    done \
 && touch src/lib.rs \
 && cargo build --locked --release --lib --target "$(rustc --print host-tuple)"
COPY src src
RUN touch src/lib.rs src/main.rs \
 && cargo build --locked --release --target "$(rustc --print host-tuple)" \
 && install -D target/*/release/evenkeel /out/usr/local/bin/evenkeel \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/ca-certificates.crt \
 && install -d -m 1777 /out/tmp /out/var/lib/evenkeel

FROM ${SHELL_IMAGE} AS nginx
# A base image that is not Alpine has to bring curl and envsubst. One that has both needs no package mirror.
RUN if command -v apk && ! { command -v curl && command -v envsubst; }; then \
      apk add --no-cache curl gettext-envsubst; \
    fi
COPY --from=build /out/ /
COPY config/docker/nginx/ /
RUN echo 'nginx:x:101:' >> /etc/group \
 && echo 'nginx:x:101:101::/var/cache/nginx:/sbin/nologin' >> /etc/passwd \
 && mkdir -p /usr/sbin /var/log/nginx /var/cache/nginx/client_temp \
 && chown nginx:0 /var/cache/nginx/client_temp \
 && chmod g+w /var/cache/nginx/client_temp /etc/nginx /etc/nginx/conf.d /run \
 && ln -s /usr/local/bin/evenkeel /usr/sbin/nginx \
 && ln -s /usr/local/bin/evenkeel /usr/sbin/nginx-debug \
 && ln -s /dev/stdout /var/log/nginx/access.log \
 && ln -s /dev/stderr /var/log/nginx/error.log
# Where the entrypoint's steps do not run, nginx expands the templates that the command has not expanded.
ENV EVENKEEL_TEMPLATES=fallback
EXPOSE 80
STOPSIGNAL SIGQUIT
ENTRYPOINT ["/docker-entrypoint.sh"]
CMD ["nginx", "-g", "daemon off;"]

FROM scratch
COPY --from=build /out/ /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/evenkeel"]
CMD ["run"]
