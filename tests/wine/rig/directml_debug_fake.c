/* A fake DirectML.Debug.dll. The real DirectML.dll loads it and asks it to wrap its device; this one
 * hands the device back as it is, and writes RIG_DML_MESSAGE as debug output. */
#include <unknwn.h>
#include "fakes.h"

__declspec(dllexport) HRESULT WINAPI DMLCreateDebugDevice(IUnknown *device, REFIID iid, void **out)
{
    char message[MAX_PATH];

    if (setting("RIG_DML_MESSAGE", message))
        OutputDebugStringA(message);
    return device->lpVtbl->QueryInterface(device, iid, out);
}
