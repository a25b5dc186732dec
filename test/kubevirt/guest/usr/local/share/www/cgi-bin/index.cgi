#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\nHello from Pod %s to %s\n' "$HOSTNAME" "$REMOTE_ADDR"
