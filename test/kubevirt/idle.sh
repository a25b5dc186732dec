#!/usr/bin/env bash
# Usage: idle.sh DISK. Makes a raw disk of idle.s.
set -euo pipefail
disk=$1
as --32 -o "$disk.o" "$(dirname "$0")/idle.s"
ld -m elf_i386 --oformat=binary -Ttext=0x7c00 --entry=0x7c00 -o "$disk" "$disk.o"
rm "$disk.o"
truncate --size 1M "$disk"
