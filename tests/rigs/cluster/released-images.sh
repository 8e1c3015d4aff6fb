#!/bin/bash
# Builds each earlier release's image from git's history, as localhost/kvbaton:RELEASE, once.
set -euo pipefail; . "$(dirname "$0")/env.sh"
cd "$HERE/../../.."
python -c '
from tests.support.releases import RELEASES
for release in RELEASES.items(): print(*release)
' | while read -r release commit; do
  [ ! -f "$IMAGES/kvbaton-$release.tar" ] || continue
  source=$CACHE/released/$release
  rm -rf "$source" "$source.wheels"; mkdir -p "$source"
  git archive "$commit" | tar -x -C "$source"
  # Pins rarely differ, so most wheels are there already.
  cp -al "$CACHE/wheels" "$source.wheels"; rm "$source.wheels/.complete"
  "$HERE/wheels.sh" "$source" "$source.wheels" </dev/null
  "$HERE/build-image.sh" "$source" "$source.wheels" "kvbaton:$release" </dev/null
  rm -rf "$source" "$source.wheels"
done
