#!/bin/sh
# shellcheck disable=SC3028 # the container runtime sets HOSTNAME
printf 'Content-Type: text/plain\r\n\r\nHello from Pod %s to %s\n' "$HOSTNAME" "$REMOTE_ADDR"
