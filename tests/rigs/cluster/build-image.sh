#!/bin/bash
# build-image.sh PROJECT WHEELHOUSE [NAME:TAG]: build PROJECT/Dockerfile as localhost/NAME:TAG (kvbaton:dev).
# The build has no network. Its pip sees only WHEELHOUSE, which must hold the build requirements too.
# The Dockerfile gets two arguments: BASE_IMAGE (Debian 12, Python 3.11, rdma-core) and, if it declares it,
# BUILD_IMAGE (the same with g++, make and Python's headers). Both are made once.
# If the cluster is up, the image is imported too.
set -euo pipefail; . "$(dirname "$0")/env.sh"
[ $# = 2 ] || [ $# = 3 ] || die "usage: build-image.sh PROJECT WHEELHOUSE [NAME:TAG]"
[ -f "$1/Dockerfile" ] || die "no Dockerfile in $1"
[ -d "$2" ] || die "no such wheelhouse folder: $2"
project=$(realpath "$1") wheels=$(realpath "$2") name=${3:-kvbaton:dev} B=$CACHE/build
[[ $name =~ ^[a-z0-9._-]+:[A-Za-z0-9._-]+$ ]] || die "not NAME:TAG: $name"
mkdir -p "$B/tmp" "$IMAGES"; export TMPDIR=$B/tmp

# A mount namespace of its own, so that no mount is left behind and /var/lib stays untouched.
online() {
  unshare --mount sh -c 'mount -t tmpfs tmpfs /var/lib && exec "$@"' - "$@"
}
BUILDAH=(buildah --root "$B/storage" --runroot "$B/run" --storage-driver overlay)
b() { online unshare --net "${BUILDAH[@]}" "$@"; }
archive() { echo "$IMAGES/${1/:/-}.tar"; }
save() {  # NAME:TAG. An archive that already holds this very image is kept.
  local id file; file=$(archive "$1")
  id=$(b inspect --type image --format '{{.FromImageID}}' "localhost/$1")
  if [ -f "$file" ] && [ "$(tar -xOf "$file" manifest.json | jq -r '.[0].Config')" = "$id.json" ]; then return; fi
  rm -f "$B/new.tar"; b push -q "localhost/$1" "docker-archive:$B/new.tar:localhost/$1"
  mv "$B/new.tar" "$file"
}
from_dir() {  # NAME:TAG DIR CONFIG-FLAGS...
  local c; c=$(b from scratch)
  b add -q "$c" "$2" / >/dev/null; b config "${@:3}" "$c"; b commit -q --rm "$c" "localhost/$1" >/dev/null
}

if ! b inspect localhost/base:1 &>/dev/null; then
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
  [ -n "$mirror" ] || die "apt knows no Debian 12 source: run install.sh first"
  rm -rf --one-file-system "$B/rootfs"
  env -u TMPDIR unshare --mount debootstrap --variant=minbase \
    --include=python3,python3-venv,ca-certificates,libibverbs1,ibverbs-providers,librdmacm1 \
    bookworm "$B/rootfs" "$mirror" >"$B/debootstrap.log" || die "see $B/debootstrap.log"
  rm -rf "$B"/rootfs/{var/cache/apt/archives/*.deb,var/lib/apt/lists/*,usr/share/{doc,man,locale}/*}
  from_dir base:1 "$B/rootfs" --env PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin
  rm -rf --one-file-system "$B/rootfs"; echo "base image: ${SECONDS}s"
fi
if grep -q '^ARG BUILD_IMAGE' "$project/Dockerfile" && ! b inspect localhost/builder:1 &>/dev/null; then
  c=$(b from --pull-never localhost/base:1)
  online "${BUILDAH[@]}" run --isolation chroot -v /etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro "$c" \
    sh -c 'apt-get update && apt-get install -y --no-install-recommends g++ make python3-dev && apt-get clean' \
    >"$B/builder.log" 2>&1 || die "see $B/builder.log"
  b commit -q --rm "$c" localhost/builder:1 >/dev/null; echo "builder image: ${SECONDS}s"
fi
if [ ! -f "$(archive pause:1)" ]; then
  install -D /usr/bin/catatonit "$B/pause/pause"   # static; -P is its pause mode
  from_dir pause:1 "$B/pause" --entrypoint '["/pause","-P"]' --cmd ''
  save pause:1
fi

printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$B/pip.conf"
b build --layers --pull-never --isolation chroot \
  -v "$wheels:/wheels:ro" -v "$B/pip.conf:/etc/pip.conf:ro" \
  --build-arg BASE_IMAGE=localhost/base:1 --build-arg BUILD_IMAGE=localhost/builder:1 \
  -t "localhost/$name" "$project" >"$B/build.log" 2>&1 || { tail -n 40 "$B/build.log" >&2; die "see $B/build.log"; }
echo "built: ${SECONDS}s"
save "$name"; echo "saved localhost/$name, $(du -m "$(archive "$name")" | cut -f1) MiB: ${SECONDS}s"
if node_pid >/dev/null; then "$HERE/x" ctr -n k8s.io images import "$(archive "$name")"; fi
