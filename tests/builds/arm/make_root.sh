#!/bin/sh
# Usage: make_root.sh FOLDER. Makes the files that qemu shows in place of the host's: Arm's C library,
# and a description of one Neoverse N1 core. Importing torch crashes on the host's x86 description.
set -eu
cpus=$1/sys/devices/system/cpu
mkdir -p "$1/proc" "$cpus/cpu0/regs/identification"
ln -sfn /usr/aarch64-linux-gnu/lib "$1/lib"
echo 0 >"$cpus/possible"
echo 0 >"$cpus/present"
echo 0x00000000414fd0c1 >"$cpus/cpu0/regs/identification/midr_el1"
printf '%s\t: %s\n' processor 0 Features 'fp asimd' 'CPU implementer' 0x41 'CPU architecture' 8 \
  'CPU variant' 0x4 'CPU part' 0xd0c 'CPU revision' 1 >"$1/proc/cpuinfo"
