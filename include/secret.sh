#!/bin/sh
# Usage: secret.sh NAME BYTES. Prints the secret .state/NAME, making it the first time.
# Airflow makes no secrets of its own when it finds an airflow.cfg, so that file calls this.
set -eu
file="$AIRFLOW_HOME/.state/$1"
if [ ! -s "$file" ]; then
    mkdir -p "$AIRFLOW_HOME/.state"
    umask 077
    head -c "$2" /dev/urandom | base64 | tr -d '\n' | tr '+/' '-_' > "$file.$$"
    ln "$file.$$" "$file" 2> /dev/null || true # if another process was first, its secret stands
    rm "$file.$$"
fi
cat "$file"
