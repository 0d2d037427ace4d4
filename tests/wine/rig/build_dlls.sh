#!/bin/bash
# Builds the rig's DLLs. setup.sh runs it inside the chroot, after build_vkd3d.sh.
set -euo pipefail
cc=x86_64-w64-mingw32-gcc

mapfile -t flags <obj/flags
(cd obj && $cc "${flags[@]}" -shared -static -s -o ../d3d12.dll ../d3d12_entry.c ./*.o ../d3d12.def)

# Wine's own dxgi.dll stays behind the fake, under another name. Without its "builtin" mark, Wine
# loads it like any other file.
wine_dxgi=$(find /usr/lib -path '*x86_64-windows/dxgi.dll')
LC_ALL=C sed 's/Wine builtin DLL/Wine renamed DLL/' "$wine_dxgi" >dxgi_wine.dll
{
    printf 'LIBRARY dxgi.dll\nEXPORTS\nCreateDXGIFactory\nCreateDXGIFactory1\nCreateDXGIFactory2\n'
    for name in DXGID3D10CreateDevice DXGID3D10RegisterLayers DXGIGetDebugInterface1; do
        echo "$name = dxgi_wine.$name"
    done
} >dxgi.def
$cc -shared -static -s -Wall -o dxgi.dll dxgi_fake.c dxgi.def
$cc -shared -static -s -Wall -o dxcore.dll dxcore_fake.c
$cc -shared -static -s -Wall -o wevtapi.dll wevtapi_fake.c
$cc -static -s -Wall -municode -std=gnu17 -o ort_app.exe ort_app.c
printf '1 VERSIONINFO\nFILEVERSION 1,15,4,0\nBEGIN\nEND\n' | x86_64-w64-mingw32-windres -J rc -o version.o
$cc -shared -static -s -Wall -o DirectML.Debug.dll directml_debug_fake.c version.o

# Qt imports Windows' own ICU, whose names have no version suffix. Wine 10 has none, so forward
# each name to conda-forge's ICU 78.
{
    printf 'LIBRARY icuuc.dll\nEXPORTS\n'
    x86_64-w64-mingw32-objdump -p icuuc78.dll | sed -nE 's/.*[] ]([A-Za-z][A-Za-z0-9_]*)_78$/\1 = icuuc78.\1_78/p' | sort -u
} >icuuc.def
$cc -shared -nostdlib -Wl,--entry=0 -s -o icuuc.dll icuuc.def
