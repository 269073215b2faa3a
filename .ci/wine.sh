# shellcheck shell=bash
# Sourced after common.sh: makes cargo build for Windows with MinGW, and run the results under Wine.
: "${tools:?}" "${scratch:?}"

need_apt wine wine64 {gcc,g++}-mingw-w64-x86-64-posix
use_oldest_rust
triple=x86_64-pc-windows-gnu
mingw=x86_64-w64-mingw32

# This toolchain has no standard library for the target, so cargo builds one. That needs two start-up objects.
export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_unwind
rustlib=$tools/rust/lib/rustlib
mkdir -p "$rustlib/$triple/lib"
for object in rsbegin rsend; do
    rustc --target $triple --emit obj "$rustlib/src/rust/library/rtstartup/$object.rs" \
        -o "$rustlib/$triple/lib/$object.o"
done

export WINEPREFIX=$tools/wine WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml,winedbg.exe= LC_ALL=C.UTF-8
export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine

# Debian's Wine has no preloader to reserve its fixed addresses. Once in a few thousand starts, Linux would place the
# heap on one of them, and the process would fail to start. Child processes inherit this setting.
#
# About as rarely, the Linux process of a program with several threads lingers after the program has ended. Wine
# kills it a second later, and the exit status is lost. So `start` runs the program, and passes on its status.
mkdir "$scratch/wine"
printf '#!/bin/sh\nexec setarch --addr-no-randomize /usr/bin/wine start /exec "$@"\n' >"$scratch/wine/wine"
chmod +x "$scratch/wine/wine"
PATH=$scratch/wine:$PATH

system32=$WINEPREFIX/drive_c/windows/system32
if [ ! -e "$system32/bcryptprimitives.dll" ]; then
    wine wineboot --init >/dev/null 2>&1
    # Rust's standard library calls this function, which Wine 8 lacks.
    $mingw-gcc -shared -xc - -o "$system32/bcryptprimitives.dll" -ladvapi32 <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(BYTE *bytes, SIZE_T count) { return RtlGenRandom(bytes, (ULONG)count); }
C
fi
# Starting Wine's services takes seconds, and they keep the output of whoever starts them open. So they are started
# once, with no output, and stay until the step ends.
wineserver --kill || true
wineserver --wait
trap 'wineserver --kill; rm -rf "$scratch"' EXIT
wineserver --persistent </dev/null >/dev/null 2>&1
wine wineboot </dev/null >/dev/null 2>&1
