#!/bin/sh
# Usage: guest-disks.sh FOLDER COMMAND..., in a mount namespace of its own.
# Runs a command that sees only the disks that the stand-in plugs into FOLDER, and none of this machine's.
set -eu
folder=$1
shift

cp -a --remove-destination /dev/null /dev/urandom "$folder/dev"
mount --bind "$folder/block" /sys/block
mount -t tmpfs none /sys/class
mount --bind "$folder/dev" /dev
exec "$@"
