# The image of opm, from the Operator Framework or from your OpenShift release.
ARG OPM_IMAGE
FROM ${OPM_IMAGE}
COPY evenkeel /configs/evenkeel
# Building the cache loads the catalog, so an invalid catalog fails the build.
RUN ["/bin/opm", "serve", "/configs", "--cache-dir=/tmp/cache", "--cache-only"]
LABEL operators.operatorframework.io.index.configs.v1=/configs
ENTRYPOINT ["/bin/opm"]
CMD ["serve", "/configs", "--cache-dir=/tmp/cache"]
