#!/usr/bin/env bash
# Runs the app in the folder $1 on a SuperLink and four SuperNodes. Start it in namespaces of its own.
set -euo pipefail
mkdir -p "$FLWR_HOME"
printf '[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:8000"\ninsecure = true\n' >"$FLWR_HOME/config.toml"
flower-superlink --insecure --port 8000 --disable-runtime-dependency-installation &
sleep 5
for site in 1 2 3 4; do
  FLWR_HOME="$FLWR_HOME/$site" flower-supernode --insecure --superlink 127.0.0.1:8000 --port "810$site" &
done
sleep 8
flwr run "$1" here --stream
